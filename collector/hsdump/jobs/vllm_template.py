"""Taking the template flags of a pasted `vllm serve` line for hsdump's own, as hsdump tokenizes."""

import json
import os
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.common.outages import is_file
from hsdump.engines.vllm.flags import flag_object, flag_value, normalise, without_flag

_TEMPLATE, _KWARGS = "--chat-template", "--default-chat-template-kwargs"


def with_vllm_template(given: dict[str, Any]) -> dict[str, Any]:
    """Return a config's values, with vLLM's template and its kwargs moved out of `vllm_args`.

    Raises UsageError if they contradict hsdump's own, or if vLLM is given another tokenizer.
    """
    words = given.get("vllm_args")
    if not isinstance(words, list | tuple):
        return given
    flags, values = normalise(list(map(str, words))), dict(given)
    if flag_value(flags, "--tokenizer") not in (None, str(given.get("model"))):
        raise UsageError(
            "hsdump tokenizes with the model's own files, so leave out vLLM's --tokenizer. To use "
            "another, put its files into a copy of the model's folder"
        )
    template, kwargs = flag_value(flags, _TEMPLATE), flag_object(flags, _KWARGS)
    if template is None and not kwargs:
        return given
    if template is not None:
        values["chat_template"] = _one_template(template, given.get("chat_template"))
    if kwargs:  # in vLLM too, they are only defaults
        own = given.get("chat_template_kwargs") or {}
        values["chat_template_kwargs"] = kwargs | (json.loads(own) if isinstance(own, str) else own)
    return values | {"vllm_args": without_flag(without_flag(flags, _TEMPLATE), _KWARGS)}


def _one_template(theirs: str, ours: Any) -> str:
    if not is_file(theirs):
        raise UsageError(f"vLLM's {_TEMPLATE} names no file; save the template, and name that file")
    if ours and os.path.realpath(ours) != os.path.realpath(theirs):
        raise UsageError(f"{_TEMPLATE} is {ours} before --, and {theirs} after it; give one")
    return theirs
