"""The options for reaching or starting vLLM servers."""

import contextlib
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)

from hsdump.common.options import LoraOptions, as_list
from hsdump.common.outages import DEFAULT_TIMEOUT
from hsdump.engines.vllm.flags import normalise


def _check_url(url: str) -> str:
    with contextlib.suppress(ValueError):  # its message quotes the port, which may be a password
        parts = urlsplit(url)
        is_whole = parts.hostname and parts.port != 0 and "@" not in parts.path
        if parts.scheme in ("http", "https") and is_whole:
            return url
    raise ValueError("expected an address such as http://localhost:8000/v1")


Url = Annotated[str, AfterValidator(_check_url)]


class ServerOptions(LoraOptions):
    """How to reach running vLLM servers, or how to start some."""

    help_group = "Engines"

    base_url: Annotated[list[Url], BeforeValidator(as_list)] = []
    """A running server to use, in place of starting one. Repeatable."""
    api_key: SecretStr | None = None
    """The servers' key. Default: $VLLM_API_KEY. Never stored."""
    max_inflight: PositiveInt | None = None
    """The most requests in flight per server. Default: enough to keep it busy."""
    timeout: PositiveFloat = DEFAULT_TIMEOUT
    """Seconds after which a silent server counts as hung, or a failing mount as gone."""
    startup_timeout: PositiveFloat = 3600
    """Seconds that a server started by hsdump gets to load the model."""
    vllm_args: list[str] = []
    """vLLM's own flags."""

    @property
    def vllm_flags(self) -> list[str]:
        return normalise(self.vllm_args)

    @model_validator(mode="after")
    def _flags_need_our_own_server(self) -> Self:
        if self.base_url and self.vllm_args:
            raise ValueError("vLLM's flags cannot change a running server: drop them or --base-url")
        return self
