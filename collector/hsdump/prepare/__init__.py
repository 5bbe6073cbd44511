"""From input files to a plan: rows are read, tokenized, masked and packed into units.

It may import `common` and `store`.
"""
