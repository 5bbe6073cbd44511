"""Finding the commands in the manual, the recipes and the help."""

import re
import shlex

_COMMAND = re.compile(r"^[# ]*(?:\w+=\S+ +)*(?:torchrun .*-m )?hsdump ([a-z]+ .*)", re.M)


def commands_in(text):
    """Return the words after `hsdump` of each line that is a command, up to any shell operator."""
    joined = re.sub(r"\\\n#?", " ", text)
    lines = (re.split(r" [|&>#]", line)[0] for line in _COMMAND.findall(joined))
    return [shlex.split(line) for line in lines]
