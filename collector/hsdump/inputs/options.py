from hsdump.options import Names, Options


class InputOptions(Options):
    input_file: Names
    """A file, folder, glob or Hugging Face dataset. Repeatable."""
