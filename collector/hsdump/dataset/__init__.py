"""Reading, selecting and verifying the states of a dump or a feed.

It may import `common`, `store`, `prepare` and `engines`.
"""
