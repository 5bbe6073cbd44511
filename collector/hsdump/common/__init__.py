"""Errors, settings, the terminal and atomic commits: what every other package needs.

It imports no other package of hsdump.
"""
