"""`--speed`: tokens a second with a fixed number of requests in flight."""

import itertools
from collections.abc import Sequence

from hsdump.jobs.score.asking import Asker
from hsdump.jobs.score.prompts import Question

MIN_REQUESTS, TURNOVERS = 16, 2  # that are timed, in all and for each place in flight
WARM_UP_TOKENS = 8


async def measure_speeds(
    asker: Asker, questions: Sequence[Question], levels: Sequence[int], title: str
) -> dict[int, float]:
    """Time the same requests on any server, so that two servers' speeds can be divided.

    Further requests keep the server full until the last timed one ends. Its rate is then the number
    in flight times a request's own rate (Little's law), with no slow end as it drains.
    """

    def first(count: int) -> list[Question]:
        return list(itertools.islice(itertools.cycle(questions), count))

    speeds = {}
    for level in sorted(set(levels)):
        # vLLM compiles some kernels when it first sees a batch of their size.
        await asker.ask(first(level), None, concurrency=level, max_tokens=WARM_UP_TOKENS)
        timed = first(max(TURNOVERS * level, min(MIN_REQUESTS, len(questions))))
        replies = await asker.ask(timed, f"{title}, {level} at a time", concurrency=level)
        tokens = sum(len(reply.ids) for reply in replies)
        speeds[level] = level * tokens / sum(reply.seconds for reply in replies)
    return speeds
