"""The engine that dumps through a vLLM server.

For each order it posts a meta file, sends one-token completions, and waits for the receipt.
"""

import asyncio
import base64
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hsdump.common.errors import EngineDownError, HsdumpError, UsageError
from hsdump.common.tasks import cancel_all, run_all
from hsdump.common.terminal import log
from hsdump.engines.base import PROBE_TOKENS, Advance, CrashedOnError
from hsdump.engines.in_flight import InFlightLimit
from hsdump.engines.proofs import TOP_TOKENS, Prover, trial_prompts
from hsdump.engines.trial import TRIAL_ARG, Trial
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.channel import (
    COUNT_ARG,
    KEY_ARG,
    POSITION_ARG,
    RESTARTED,
    TOUCH_SECONDS,
    Answer,
    Channel,
    Meta,
    ServerInfo,
    explain_refusal,
    new_key,
)
from hsdump.engines.vllm.client import Client, RefusedError
from hsdump.prepare.rows.conversation import RowError
from hsdump.store.dump.engine_record import EngineRecord, Proofs
from hsdump.store.states.conversation import Conversation, ImagePrompt, ReadImage, common_prefix
from hsdump.store.writer.order import Fault, Order, Receipt

MAX_INFLIGHT = 512
# Amounts of work are in steps, of --max-num-batched-tokens each.
SENT_STEPS = 5  # in flight: two running, one waiting, and two to cover HTTP's latency
OPEN_STEPS, OPEN_ORDERS = 32, 4  # take another order while uncommitted work is below either limit
BUNDLES_PER_STEP = 8  # a request carries short conversations up to this fraction of a step
SENT_IMAGE_BYTES = 256 << 20
POLL_SECONDS = 0.01
PROBE_ANSWER_SECONDS = 3
QUIET_SECONDS = 5  # with every reply in but no receipt for this long, probe for a restart
# A long test prompt must exceed a model's sliding window. On a GPU, a few of them fill a step.
CPU_TRIAL_TOKENS, GPU_TRIAL_TOKENS, GPU_LONG_TRIALS = 256, 4096, 4
GREEDY_PARAMS = {  # for the proofs; these override the model's own sampling defaults
    "max_tokens": 1,
    "temperature": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logprobs": TOP_TOKENS,
    "return_tokens_as_token_ids": True,
}


class _Load:
    """The tokens that an order must compute: `costs` by position, `total`, and still `queued`."""

    def __init__(self, order: Order, share: bool) -> None:
        conversations = order.conversations
        self.costs = [len(conversation) - order.first_token for conversation in conversations]
        if share:
            for at in range(1, len(conversations)):
                shared = common_prefix(conversations[at - 1].keys, conversations[at].keys)
                self.costs[at] -= shared - 1  # vLLM computes the last token even if it is cached
        self.total = self.queued = sum(self.costs)


class VllmRank:
    """A server's data-parallel rank, with its own scheduler, cache and writer. Most have one."""

    def __init__(self, server: Server, client: Client, channel: Channel) -> None:
        self._server, self._client, self._channel = server, client, channel
        self._window = InFlightLimit(server.options.max_inflight or MAX_INFLIGHT)
        self._image_window = InFlightLimit(MAX_INFLIGHT)  # counts bytes, not tokens
        self._loads: dict[str, _Load] = {}
        self._answered: set[str] = set()
        self._listed_at = 0.0

    @property
    def name(self) -> str:
        return self._client.name

    @property
    def queued_tokens(self) -> int:
        return sum(load.queued for load in self._loads.values())

    @property
    def _sent_steps(self) -> int:
        """Each further stage of a pipeline works on a step of its own."""
        return SENT_STEPS + self.info.num_stages - 1

    async def start(self) -> None:
        self._model = await self._server.served_name()
        self.info = await self._probe()

    async def prove(self) -> Proofs:
        info = self.info
        length = min(info.step_tokens, GPU_TRIAL_TOKENS if info.on_gpu else CPU_TRIAL_TOKENS)
        count = min(info.step_tokens // length, GPU_LONG_TRIALS) if info.on_gpu else 1
        first, others = trial_prompts([length] * count, info.max_model_len - 1)
        alone = await self._trial(first)
        prover = Prover(self.name, info.dtype, info.is_quantized, info.norm_fit)
        return prover.prove(alone, await run_all(map(self._trial, others)))

    def wants_more(self) -> bool:
        loads, step = self._loads.values(), self.info.step_tokens
        queued_steps = self._sent_steps + 1  # one more is ready to be sent
        return self.queued_tokens < queued_steps * step and (
            len(loads) < OPEN_ORDERS or sum(load.total for load in loads) < OPEN_STEPS * step
        )

    async def dump(self, order: Order, advance: Advance, isolated: bool) -> Receipt:
        limit = self.info.max_model_len
        detail = f"the server's --max-model-len is {limit}, and must exceed a conversation's length"
        too_long = [position for position, c in enumerate(order.conversations) if len(c) >= limit]
        if too_long:
            return Receipt(faults=dict.fromkeys(too_long, Fault(reason="refused", detail=detail)))
        meta = Meta(order=order, instance=self.info.instance, lora=self._server.options.lora_name)
        with self._posted(meta) as key:
            self._loads[key] = _Load(order, order.share_prefixes and not isolated)
            sending = asyncio.create_task(self._send_all(key, order, advance, isolated))
            waiting = asyncio.create_task(self._await_answer(key))
            tasks: list[asyncio.Task] = [sending, waiting]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if not waiting.done():
                    if refused := sending.result():
                        return Receipt(faults=refused)
                    watching = asyncio.create_task(self._watch())
                    tasks.append(watching)
                    await asyncio.wait([waiting, watching], return_when=asyncio.FIRST_COMPLETED)
                    if not waiting.done():
                        watching.result()
                answer = waiting.result()
                if answer.error and answer.error.reason == RESTARTED:
                    raise EngineDownError(f"{self.name} {answer.error.detail}")
                return answer
            finally:
                self._loads.pop(key, None)
                await cancel_all(tasks)

    @contextlib.contextmanager
    def _posted(self, meta: Meta) -> Iterator[str]:
        key = new_key()
        try:
            self._channel.post(key, meta)
            yield key
        finally:
            self._channel.withdraw(key)

    async def _send_all(
        self, key: str, order: Order, advance: Advance, isolated: bool
    ) -> dict[int, Fault]:
        """Send an order's requests. Return the conversations that were refused, by position."""
        conversations, refused = order.conversations, {}
        share, load = order.share_prefixes and not isolated, self._loads[key]
        has_images = any(conversation.images for conversation in conversations)
        read_image = await asyncio.to_thread(order.image_reader) if has_images else None

        def salt_for(position: int) -> str:
            # The feed sets its own salt and keeps the cached tokens' rows. If it turns out to
            # lack some, the receipt says so.
            if order.cache_salt and not isolated:
                return order.cache_salt
            # A cached token yields no states. Under a salt that only this attempt uses, every
            # cached token was computed for this attempt, so its row is already being written.
            return key if share else f"{key}-{position}"

        async def send(positions: range) -> None:
            salt = salt_for(positions.start)
            cost = sum(load.costs[position] for position in positions)
            try:
                async with self._window.admit(cost, self._sent_steps * self.info.step_tokens):
                    prompt = conversations[positions.start].image_prompt
                    if read_image and prompt:
                        await self._complete_images(prompt, read_image, key, positions.start, salt)
                    else:
                        prompts = [conversations[at].input_ids.tolist() for at in positions]
                        await self._complete(prompts, key, positions.start, salt)
            except RowError as error:
                refused[positions.start] = Fault(reason=error.reason, detail=error.detail)
            except RefusedError as error:
                if len(positions) > 1:  # send them singly, to find the one at fault
                    await run_all(send(range(position, position + 1)) for position in positions)
                    return
                refused[positions.start] = Fault(reason="refused", detail=str(error))
            except EngineDownError as error:
                if isolated:
                    raise CrashedOnError(str(error), conversations[positions.start]) from None
                raise
            load.queued -= cost
            advance(sum(len(conversations[position]) for position in positions))

        # A request has one cache salt, so conversations are bundled only if they may share rows.
        requests = _bundle(conversations, self.info.step_tokens // BUNDLES_PER_STEP if share else 0)
        if isolated:
            for positions in requests:
                await send(positions)
        else:
            await run_all(map(send, requests))
        return refused

    async def _complete(self, prompts: list[list[int]], key: str, position: int, salt: str) -> None:
        body = {"model": self._model, "prompt": prompts, "max_tokens": 1, "temperature": 0}
        keyed = {KEY_ARG: key, POSITION_ARG: position, COUNT_ARG: len(prompts)}
        await self._client.post("/v1/completions", body | {"cache_salt": salt, "vllm_xargs": keyed})

    async def _complete_images(
        self, prompt: ImagePrompt, read: ReadImage, key: str, position: int, salt: str
    ) -> None:
        def parts() -> list[dict[str, str]]:
            encoded = (base64.b64encode(read(image)).decode() for image in prompt.images)
            return [{"type": "image_url", "url": f"data:image/*;base64,{data}"} for data in encoded]

        keyed = {KEY_ARG: key, POSITION_ARG: position}
        body = {"model": self._model, "token_ids": prompt.token_ids.tolist(), "cache_salt": salt}
        body["sampling_params"] = {"max_tokens": 1, "temperature": 0, "extra_args": keyed}
        size = sum(image.num_bytes for image in prompt.images)
        async with self._image_window.admit(size, SENT_IMAGE_BYTES):
            body["content_parts"] = await asyncio.to_thread(parts)
            await self._client.post("/inference/v1/generate", body)

    async def _await_answer(self, key: str) -> Answer:
        touched_at = time.monotonic()
        while key not in self._answered:
            await asyncio.sleep(POLL_SECONDS)
            now = time.monotonic()
            if now - self._listed_at >= POLL_SECONDS:  # one listing serves every open order
                self._answered, self._listed_at = self._channel.answered(), now
            if now - touched_at > TOUCH_SECONDS:
                try:
                    os.utime(self._channel.meta_path(key))
                except FileNotFoundError:  # we were suspended, and the plugin gave up on us
                    return Answer(error=Fault(reason="abandoned", detail="its meta file is gone"))
                touched_at = now
        return self._channel.read_answer(key)

    async def _watch(self) -> None:
        """Raise EngineDownError once the receipt is overdue, or the server has been restarted."""
        seconds = self._server.options.timeout
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            await asyncio.sleep(min(QUIET_SECONDS, seconds))
            if (await self._probe()).instance != self.info.instance:
                raise EngineDownError(f"{self.name} was restarted")
        raise EngineDownError(f"{self.name} committed no file in {seconds:g} s (--timeout)")

    async def _trial(self, prompt: list[int]) -> Trial:
        with self._posted(Meta(order=None)) as key:
            body = {"model": self._model, "prompt": [prompt], "cache_salt": key, **GREEDY_PARAMS}
            try:
                reply = await self._client.post(
                    "/v1/completions", body | {"vllm_xargs": {TRIAL_ARG: key}}
                )
                answer = await asyncio.wait_for(self._await_answer(key), PROBE_ANSWER_SECONDS)
                top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
                served = {int(name.removeprefix("token_id:")): value for name, value in top.items()}
            except (RefusedError, TimeoutError, LookupError, TypeError, ValueError) as error:
                raise UsageError(
                    f"{self.name} cannot run the proofs ({str(error) or 'its plugin is older'}). "
                    f"Start it with this hsdump and a --max-logprobs of {TOP_TOKENS} or more, or "
                    "pass --skip-proofs"
                ) from None
            if answer.error:
                raise HsdumpError(f"{self.name}: {answer.error.detail}")
            return replace(self._channel.read_trial(key), served=served)

    async def _probe(self) -> ServerInfo:
        with self._posted(Meta(order=None)) as key:
            try:
                await self._complete([PROBE_TOKENS], key, 0, key)
                # The plugin answers a probe before the reply leaves.
                answer = await asyncio.wait_for(self._await_answer(key), PROBE_ANSWER_SECONDS)
            except RefusedError as error:
                raise UsageError(f"{self.name} refuses a one-token completion: {error}") from None
            except TimeoutError:
                raise UsageError(
                    f"{self.name} replies, but hsdump's plugin does not answer in "
                    f"{self._channel.folder}. Start the server with `hsdump serve`, as the same "
                    "user and with the same --channel-dir and --meta-channel-id"
                ) from None
        if answer.server is None:
            detail = explain_refusal(answer.error.detail) if answer.error else "no info"
            raise HsdumpError(f"{self.name}: {detail}")
        return answer.server


def _bundle(conversations: Sequence[Conversation], budget: int) -> Iterator[range]:
    """Group short neighbours into requests: with one each, vLLM's front end starves the GPU.

    The plugin tells a request's prompts apart by their tokens, so identical prompts go in separate
    requests. A request with images has one prompt.
    """
    start, size, seen = 0, 0, set[bytes]()
    for position, conversation in enumerate(conversations):
        tokens = conversation.input_ids.tobytes()
        is_apart = conversation.images or conversations[start].images or tokens in seen
        if seen and (size + len(conversation) > budget or is_apart):
            yield range(start, position)
            start, size, seen = position, 0, set()
        size += len(conversation)
        seen.add(tokens)
    yield range(start, len(conversations))


class VllmEngine:
    """Checks a server's ranks at start-up, and spreads the orders over them."""

    def __init__(
        self, server: Server, channel: Channel, check: Callable[[ServerInfo], None], *, proves: bool
    ) -> None:
        self._server, self._channel, self._check, self._proves = server, channel, check, proves
        self._proofs: dict[str, Proofs] = {}  # by instance

    @property
    def name(self) -> str:
        return self._server.client.name

    async def start(self) -> EngineRecord:
        await self._server.start()
        self._ranks = await self._start_ranks()
        self.info = self._ranks[0].info
        for rank in self._ranks:
            self._check(rank.info)
        proofs, *_ = await run_all(map(self._prove, self._ranks))
        return self.info.record.model_copy(update={"proofs": proofs})

    async def restart(self) -> EngineRecord:
        await self._server.restart(self._server.options.timeout)
        return await self.start()

    def wants_more(self) -> bool:
        return any(rank.wants_more() for rank in self._ranks)

    async def dump(self, order: Order, advance: Advance, isolated: bool) -> Receipt:
        """Send the whole order to one rank, which then holds its writer and its cached prefixes."""
        rank = min(self._ranks, key=lambda rank: (not rank.wants_more(), rank.queued_tokens))
        return await rank.dump(order, advance, isolated)

    async def _start_ranks(self) -> list[VllmRank]:
        server, client = self._server, self._server.client
        any_rank = VllmRank(server, client, self._channel)
        await any_rank.start()
        count = any_rank.info.num_ranks
        if count == 1:
            return [any_rank]
        ranks = [VllmRank(server, client.for_rank(n), self._channel) for n in range(count)]
        await run_all(rank.start() for rank in ranks)
        if [rank.info.rank for rank in ranks] != list(range(count)):
            raise UsageError(
                f"{self.name} ignores the header that picks a data-parallel rank: give --base-url "
                "the server's own address, and not a proxy's"
            )
        return ranks

    async def _prove(self, rank: VllmRank) -> Proofs:
        if not self._proves:
            return Proofs()
        if rank.info.instance not in self._proofs:
            started = time.monotonic()
            proofs = self._proofs[rank.info.instance] = await rank.prove()
            log(f"{rank.name} passed its proofs in {time.monotonic() - started:.1f} s: {proofs}.")
        return self._proofs[rank.info.instance]
