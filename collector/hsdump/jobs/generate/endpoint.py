"""A started vLLM server as a generating job sees it, and asking one for a completion."""

from collections.abc import Sequence
from typing import Any

from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.tasks import run_to_end
from hsdump.common.weights import absolute_model
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.owned import open_servers
from hsdump.engines.vllm.window import RequestWindow
from hsdump.jobs.generate.config import JobOptions


class WrongReplyError(HsdumpError):
    """The server answered one request, but not as asked."""


class Endpoint:
    name: str  # the `model` of requests; this and the next are known after `start`
    context: int  # the most tokens in a prompt and its reply

    def __init__(self, server: Server) -> None:
        self.server, self.client = server, server.client
        self.window = RequestWindow(server.client)

    async def start(self) -> None:
        await self.server.start()
        context = (await self.client.models())[0].get("max_model_len")
        if not isinstance(context, int):
            raise UsageError(f"{self.client.name} states no max_model_len: is it a vLLM server?")
        self.name, self.context = await self.server.served_name(), context
        await self.window.scrape()

    async def complete(
        self, prompt: list[int], *, images: Sequence[str] = (), **fields: Any
    ) -> dict[str, Any]:
        """Return the only choice, with `token_ids` and `metrics`. None in `fields` is left out."""
        fields = {name: value for name, value in fields.items() if value is not None}
        self.window.sent(len(prompt), fields["max_tokens"])
        body = {"model": self.name, "prompt": prompt, "return_token_ids": True} | fields
        if images:
            reply = await self._complete_images(prompt, images, fields)
        else:
            reply = await self.client.post("/v1/completions", body)
        try:
            (choice,) = reply["choices"]
            echo, finish = prompt if images else choice["prompt_token_ids"], choice["finish_reason"]
            if echo == prompt and choice["token_ids"] and finish not in ("abort", "error"):
                return dict(choice, metrics=reply.get("metrics"))
        except (KeyError, TypeError, ValueError):
            echo = None
        if echo is None:
            raise UsageError(f"{self.client.name} returns no token ids: it needs vLLM 0.26+")
        what = f"gave the reply up ({finish})" if echo == prompt else "changed the prompt's tokens"
        raise WrongReplyError(f"the server {what}")

    async def _complete_images(
        self, prompt: list[int], images: Sequence[str], fields: dict[str, Any]
    ) -> Any:
        """Use the only route that takes token ids together with images."""
        body = {"model": self.name, "token_ids": prompt, "sampling_params": fields}
        body["content_parts"] = [{"type": "image_url", "url": url} for url in images]
        try:
            return await self.client.post("/inference/v1/generate", body)
        except UsageError:  # vLLM answers 403 there until the route is opened
            remedy = "start it with --enable-scale-out"
            raise UsageError(f"{self.client.name} takes no images: {remedy}") from None


def served_model(options: JobOptions) -> str:
    """Return the hub name or the path of the weights that will answer."""
    if options.model and not options.base_url:
        return absolute_model(options.model)

    async def ask() -> set[str]:
        async with open_servers(options, list) as servers:
            for server in servers:
                await server.start()
            cards = [(await server.client.models())[0] for server in servers]
        return {str(card.get("root") or card["id"]) for card in cards}

    roots = run_to_end(ask())
    if len(roots) > 1:
        raise UsageError(f"the servers run different models: {', '.join(sorted(roots))}")
    return roots.pop()
