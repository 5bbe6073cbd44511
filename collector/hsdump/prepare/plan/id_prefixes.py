"""What --ids-per-source puts before a source's ids: the shortest free end of its path."""

import itertools
from collections.abc import Sequence

from hsdump.prepare.rows.sources import Source
from hsdump.store.dump.plan import Plan


def id_prefixes(sources: Sequence[Source], plan: Plan) -> dict[str, str]:
    """By path. A source keeps its prefix, and one that has moved takes that of its old place."""
    paths = [source.path for source in sources]
    earlier = plan.parts[-1].id_prefixes if plan.parts else {}
    prefixes = {path: earlier[path] for path in paths if path in earlier}
    taken = set(prefixes.values())
    for path in paths:
        if path not in prefixes:
            ends = itertools.accumulate(reversed(path.split("/")), lambda end, to: f"{to}/{end}")
            prefixes[path] = next((end for end in ends if end not in taken), path)
            taken.add(prefixes[path])
    return prefixes
