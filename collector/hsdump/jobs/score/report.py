"""A score as text, and as a picture."""

import importlib.util
import io
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from hsdump.common.commit import storage_errors
from hsdump.common.errors import UsageError
from hsdump.common.terminal import printable
from hsdump.jobs.score.result import Acceptance, ScoreResult

PLOT_FORMATS = "png", "svg", "pdf"
PLOT_MARK = "hsdump score"  # in the file's metadata, so that only such a file is replaced
PLOTTED_SOURCES = 9
PADDED_CACHE = 0.75  # a drafter's own layers take far less than a quarter of the cache


def describe_score(result: ScoreResult) -> str:
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in result.left_out.items())
    opening = [
        f"Drafter: {printable(result.drafter)}",
        f"Target: {printable(result.model)}",
        *([f"Prompts left out: {left_out}"] if left_out else []),
    ]
    blocks = [opening, _lengths(result), _positions(result), _proof(result), *_speed(result)]
    return "\n\n".join("\n".join(lines) for lines in blocks)


def _lengths(result: ScoreResult) -> list[str]:
    groups = [("All", result), *_sources(result).items()]
    groups += [(f"Context {name}", each) for name, each in result.by_context.items()]
    rows = [
        (
            name,
            f"{each.conversations:,}",
            f"{each.rounds:,}",
            f"{each.served_length:.2f}",
            "{:.2f} to {:.2f}".format(*each.interval) if each.interval else "",
        )
        for name, each in groups
    ]
    return _table([("", "Conversations", "Rounds", "Accepted length", "95% interval"), *rows])


def _positions(result: ScoreResult) -> list[str]:
    rows = [
        (
            f"Draft {number}",
            f"{share.accepted:.1%}",
            "{:.1%} to {:.1%}".format(*share.interval) if share.interval else "",
        )
        for number, share in enumerate(result.by_position, 1)
    ]
    return _table([("", "Accepted", "95% interval"), *rows])


def _proof(result: ScoreResult) -> list[str]:
    proof, reason = result.proof, printable(result.proof.reason)
    if proof.status == "skipped":
        return [f"The proof of the round did not run, since {reason}."]
    if proof.status == "error":
        return [f"The proof of the round broke off: {reason}. --skip-proofs scores without it."]
    lines = [
        f"The proof of the round {proof.status}" + (f": {reason}." if reason else "."),
        f"Of {proof.rounds:,} rounds, {proof.rounds_that_differ:,} differ from what the model of "
        f"{proof.trainer} predicts, {proof.beyond_rounding:,} of them by more than rounding.",
        f"The accepted length is {result.served_length:.3f}, and the model of {proof.trainer} "
        f"expects {result.expected_length:.3f}.",
    ]
    if proof.status == "failed":
        rows = [(s.description, f"{s.rounds_that_differ:,}") for s in proof.suspects]
        own = "the trained settings", f"{proof.rounds_that_differ:,}"
        lines += ["", *_table([("If it were served with", "Rounds that differ"), own, *rows])]
    return lines


def _speed(result: ScoreResult) -> list[list[str]]:
    if not (result.speedup and result.tokens_per_second):
        return []
    rows = [
        (f"{level:,}", f"{each.without_drafter:,.0f}", f"{each.with_drafter:,.0f}", f"{ratio:.2f}")
        for (level, each), ratio in zip(
            result.tokens_per_second.items(), result.speedup.values(), strict=True
        )
    ]
    heading = "Requests at a time", "Tokens/s without", "With the drafter", "Speedup"
    return [_table([heading, *rows]), [_where_it_pays(result.speedup), *_cache(result)]]


def _where_it_pays(speedup: dict[int, float]) -> str:
    paying = [level for level, ratio in speedup.items() if ratio > 1]
    if not paying:
        return "Speculation does not pay at any of these loads."
    if len(paying) == len(speedup):
        return "Speculation pays at all of these loads."
    if paying != list(speedup)[: len(paying)]:
        return f"Speculation pays only at {' and '.join(map(str, paying))} requests at a time."
    last, following = paying[-1], list(speedup)[len(paying)]
    return f"Speculation stops paying between {last:,} and {following:,} requests at a time."


def _cache(result: ScoreResult) -> list[str]:
    own, plain = result.kv_cache_tokens.with_drafter, result.kv_cache_tokens.without_drafter
    if not (own and plain):
        return ["vLLM did not report the size of its KV cache."]
    lines = [
        f"The KV cache holds {own:,} tokens with the drafter, and {plain:,} without "
        f"({own / plain - 1:+.1%})."
    ]
    if own / plain < PADDED_CACHE:
        lines.append(
            "If the drafter has a sliding window and the target has none, try vLLM's "
            "--disable-hybrid-kv-cache-manager."
        )
    return lines


def _sources(result: ScoreResult) -> dict[str, Acceptance]:
    """Name each source by its file, where that tells it from the others. One needs no line."""
    files = Counter(map(os.path.basename, result.by_source))
    return {
        printable(file if files[file := os.path.basename(source)] == 1 else source): each
        for source, each in result.by_source.items()
        if len(result.by_source) > 1
    }


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    rows = list(rows)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    ]


def require_plottable(path: Path) -> None:
    """Refuse a --plot that could not be written, before any server starts."""
    if path.suffix[1:].lower() not in PLOT_FORMATS:
        raise UsageError(f"--plot {path}: the name must end in .{', .'.join(PLOT_FORMATS)}")
    if not path.parent.is_dir():
        raise UsageError(f"--plot {path}: there is no folder {path.parent}")
    if path.exists() and not (path.is_file() and PLOT_MARK.encode() in path.read_bytes()):
        raise UsageError(f"--plot {path} exists, and is no plot of hsdump's: name another file")
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: install hsdump[plot]")


def plot_score(result: ScoreResult, path: Path) -> None:
    """Draw the share of rounds that accept each draft, in all and for the largest sources."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes, positions = figure.subplots(), range(1, len(result.by_position) + 1)
    largest = sorted(_sources(result).items(), key=lambda source: -source[1].rounds)
    for number, (name, each) in enumerate([("All", result), *largest[:PLOTTED_SOURCES]]):
        shares = [100 * share.accepted for share in each.by_position]
        style = {"linewidth": 1} if number else {"linewidth": 2.5, "color": "black"}
        label = f"{each.served_length:.2f}  {name}".replace("$", r"\$")
        (line,) = axes.plot(positions, shares, marker="o", label=label, **style)  # type: ignore[arg-type]
        if intervals := [share.interval for share in each.by_position if share.interval]:
            low, high = ([100 * bound for bound in side] for side in zip(*intervals, strict=True))
            axes.fill_between(positions, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.set(xlabel="Draft position", ylabel="Rounds that accept it (%)")
    axes.set(xticks=positions, ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.legend(title="Accepted length")
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), metadata={"Creator": PLOT_MARK})
    with storage_errors(path):
        path.write_bytes(picture.getvalue())
