"""States on disk: codecs, file formats, the writer, and a dump's folder with its plan.

It may import `common`.
"""
