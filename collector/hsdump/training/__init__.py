"""Handing states to a trainer: directly, or as an export in the trainer's own format.

It may import every package but `jobs` and `cli`.
"""
