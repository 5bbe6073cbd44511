"""A vLLM server as one engine. Its data-parallel ranks take orders apart, and fail together."""

import time
from collections.abc import Callable

from hsdump.common.errors import UsageError
from hsdump.common.tasks import run_all
from hsdump.common.terminal import log
from hsdump.engines.base import Advance
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.channel import Channel, ServerInfo
from hsdump.engines.vllm.engine import VllmRank
from hsdump.store.dump.engine_record import EngineRecord, Proofs
from hsdump.store.writer.order import Order
from hsdump.store.writer.receipt import Receipt


class VllmEngine:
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
        """An order stays on one rank, where its writer and its shared prefixes live."""
        rank = min(self._ranks, key=lambda rank: (not rank.wants_more(), rank.queued_tokens))
        return await rank.dump(order, advance, isolated)

    async def _start_ranks(self) -> list[VllmRank]:
        server, client = self._server, self._server.client
        await (any_rank := VllmRank(server, client, self._channel)).start()
        if (count := any_rank.info.num_ranks) == 1:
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
