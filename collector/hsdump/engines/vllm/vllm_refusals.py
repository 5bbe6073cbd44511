"""vLLM's flags that cannot work, refused before anything is planned or loaded."""

import os
from collections.abc import Sequence

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.engines.vllm.vllm_flags import flag_count, flag_value

_DRAFTS = "a dump only prefills, and a drafter would take over the layers that it captures"
_BALANCED = "hsdump deals the work to the ranks itself, so keep to --data-parallel-size"
_MICRO_BATCHES = "micro-batches are not known to return the layers in order"
_HIDES_STATES = {
    "--worker-cls": "that is how hsdump loads its plugin",
    "--speculative-config": _DRAFTS,
    "--spec-method": _DRAFTS,
    "--spec-model": _DRAFTS,
    "--kv-sharing-fast-prefill": "it skips prompt tokens",
    "--enable-dbo": _MICRO_BATCHES,
    "--ubatch-size": _MICRO_BATCHES,
    "--enable-elastic-ep": "the ranks must stay as they start",
    "--data-parallel-external-lb": _BALANCED,
    "--data-parallel-hybrid-lb": _BALANCED,
    "--data-parallel-multi-port-external-lb": _BALANCED,
    "--data-parallel-rank": _BALANCED,
    "--grpc": "hsdump speaks HTTP",
}
_PRIVATE = "a server that hsdump starts listens on a private socket"
_NOT_OURS = {
    "--api-key": _PRIVATE,  # and vLLM could copy the key into its log
    "--ssl-keyfile": _PRIVATE,
    "--ssl-certfile": _PRIVATE,
    "--headless": "such a node serves nothing; see `submit --nodes-per-task`",
}
_TOKENIZED_HERE = {
    "--chat-template": "--chat-template",
    "--default-chat-template-kwargs": "--chat-template-kwargs",
}


def require_capturable(flags: Sequence[str]) -> None:
    """For any server with the plugin."""
    _refuse(flags, _HIDES_STATES)
    for name, kind in ("pipeline", "pipeline"), ("prefill-context", "prefill context"):
        if flag_count(flags, f"--{name}-parallel-size") > 1:
            raise UsageError(
                f"hsdump cannot capture with {kind} parallelism: use --tensor-parallel-size, "
                "also across nodes, or --data-parallel-size"
            )
    if flag_value(flags, "--runner") not in (None, "auto", "generate"):
        raise UsageError("hsdump needs a model that generates: leave out vLLM's --runner")


def require_private(flags: Sequence[str]) -> None:
    """For a server that hsdump starts and talks to."""
    _refuse(flags, _NOT_OURS)


def require_model(flags: Sequence[str], model: str) -> None:
    named = flag_value(flags, "--model")
    if named is not None and os.path.realpath(named) != os.path.realpath(model):
        raise UsageError(f"vLLM's flags name the model {named!r}, but --model is {model!r}")


def warn_of_unused(flags: Sequence[str]) -> None:
    for theirs, ours in _TOKENIZED_HERE.items():
        if flag_value(flags, theirs) is not None:
            log(
                f"warning: hsdump tokenizes, so vLLM's {theirs} does nothing. Give {ours} before --"
            )


def _refuse(flags: Sequence[str], reasons: dict[str, str]) -> None:
    for name, reason in reasons.items():
        if flag_value(flags, name) is not None:
            raise UsageError(f"leave out vLLM's {name}: {reason}")
