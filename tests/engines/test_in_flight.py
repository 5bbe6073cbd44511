"""Requests leave in order, and no faster than they are answered."""

import asyncio

import pytest

from hsdump.common.tasks import cancel_all
from hsdump.engines.in_flight import MIN_REQUESTS, InFlightLimit


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("most", "tokens", "at_once"),
    [(99, 10, 10), (99, 15, 7), (99, 1000, MIN_REQUESTS), (6, 1, 6), (1, 1000, 1)],
)
def test_each_reply_or_cancellation_lets_the_next_request_out(most, tokens, at_once):
    async def scenario():
        window, sent, replies = InFlightLimit(most), [], [asyncio.Event() for _ in range(20)]

        async def request(number):
            async with window.admit(tokens, 100):
                sent.append(number)
                await replies[number].wait()

        tasks = [asyncio.create_task(request(number)) for number in range(20)]
        await settle()
        assert sent == list(range(at_once))
        replies[0].set()
        await settle()
        assert sent == list(range(at_once + 1))
        await cancel_all([tasks[at_once + 1], tasks[at_once]])  # one waits, and one is out
        await settle()
        assert sent == [*range(at_once + 1), at_once + 2]
        await cancel_all(tasks)

    asyncio.run(scenario())
