"""The `hsdump` command: it parses flags, calls one function and prints the result.

It may import every other package.
"""
