"""The vLLM servers of a generation job: opening them, and asking one for a completion."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.options import ModelOptions, given_values
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.client import Client
from hsdump.engines.vllm.owned import OwnedServer, open_servers
from hsdump.jobs.generate.config import JobOptions


class WrongReplyError(HsdumpError):
    """The server answered one request, but not as asked."""


@dataclass(frozen=True)
class Endpoint:
    """A started server, with what requests need to know about it."""

    server: Server
    client: Client  # the server's, with the job's own time-out
    name: str  # the `model` of requests
    context: int  # the most tokens in a prompt and its reply

    @classmethod
    async def start(cls, server: Server, timeout: float) -> Self:
        await server.start()
        context = (await server.client.models())[0].get("max_model_len")
        if not isinstance(context, int):
            raise UsageError(f"{server.client.name} states no max_model_len: is it a vLLM server?")
        return cls(server, server.client.with_timeout(timeout), await server.served_name(), context)

    async def complete(self, prompt: list[int], **fields: Any) -> dict[str, Any]:
        """Return a completion's only choice, with its `token_ids`. None in `fields` is left out."""
        body = {"model": self.name, "prompt": prompt, "return_token_ids": True}
        body |= {name: value for name, value in fields.items() if value is not None}
        reply = await self.client.post("/v1/completions", body)
        try:
            (choice,) = reply["choices"]
            echo, finish = choice["prompt_token_ids"], choice["finish_reason"]
            if echo == prompt and choice["token_ids"] and finish not in ("abort", "error"):
                return choice
        except (KeyError, TypeError, ValueError):
            echo = None
        if echo is None:
            raise UsageError(f"{self.client.name} returns no token ids: it needs vLLM 0.26+")
        what = f"gave the reply up ({finish})" if echo == prompt else "changed the prompt's tokens"
        raise WrongReplyError(f"the server {what}")


def job_servers(options: JobOptions) -> contextlib.AbstractAsyncContextManager[list[Server]]:
    """Open the servers of --base-url, or else one for --model. They need no hsdump plugin."""
    return open_servers(options, lambda: [OwnedServer(model_options(options, ""), options)])


async def served_model(options: JobOptions, servers: Sequence[Server]) -> str:
    """Return the hub name or the path of the weights that will answer."""
    if options.model and not options.base_url:
        return os.path.abspath(options.model) if os.path.isdir(options.model) else options.model
    roots = set()
    for server in servers:
        await server.start()
        card = (await server.client.models())[0]
        roots.add(str(card.get("root") or card["id"]))
    if len(roots) > 1:
        raise UsageError(f"the servers run different models: {', '.join(sorted(roots))}")
    return roots.pop()


def model_options(options: JobOptions, served: str) -> ModelOptions:
    return ModelOptions.pick(given_values(options) | {"model": options.model or served})
