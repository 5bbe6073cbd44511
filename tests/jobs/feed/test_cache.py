"""The feed's cache, under callers that overlap, fail and leave."""

import asyncio
import random

import numpy as np
import pytest

from hsdump.jobs.feed.cache import StateCache

ROW, FILE, LONGEST = 10, 7, 12


@pytest.mark.parametrize("seed", range(30))
def test_every_caller_gets_its_own_rows_within_the_bound(tmp_path, seed):
    rng = random.Random(seed)
    capacity = rng.choice([1, 2, 6]) * (FILE + LONGEST * ROW + 5)
    cache = StateCache(tmp_path, capacity, ROW, FILE, shares_prefixes=seed % 5 > 0)
    engines, served = [], []

    async def pause():
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)

    async def compute(segment):
        await pause()
        segment.path.write_bytes(bytes(segment.size))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= cache.used <= capacity
        cache.finish(segment, "failed" if rng.random() < 0.1 else None)

    async def call(ids, extra_bytes):
        await pause()
        async with cache.lease(ids, extra_bytes) as lease:
            try:
                if lease.new:
                    engines.append(asyncio.create_task(compute(lease.new)))
                at = 0
                for segment, count in lease.pieces:
                    await segment.done.wait()
                    await pause()
                    assert segment.start == at and segment.path.exists()
                    at += count
                    assert np.array_equal(segment.keys[:at], ids[:at])
                assert at == len(ids)
                served.append(lease)
            finally:
                cache.release(extra_bytes)

    async def main():
        prompts = (rng.choices([1, 2], [4, 1], k=rng.randint(1, LONGEST)) for _ in range(80))
        calls = [asyncio.create_task(call(np.array(ids), rng.choice([0, 5]))) for ids in prompts]
        for leaving in calls[::8]:
            await pause()
            leaving.cancel()
        await asyncio.wait_for(asyncio.gather(*(c for n, c in enumerate(calls) if n % 8)), 20)
        await asyncio.gather(*engines)
        async with (
            asyncio.timeout(1),
            cache.lease(np.full(LONGEST, 3), capacity - FILE - LONGEST * ROW),
        ):
            assert not list(tmp_path.iterdir())  # so nothing was left pinned

    asyncio.run(main())
    assert len(served) >= 70 and not cache.num_waiting
    assert any(len(lease.pieces) > 1 for lease in served) == (seed % 5 > 0)
