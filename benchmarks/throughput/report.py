"""The benchmark's table and chart. Also runs alone: `report.py results.json chart.svg`."""

import json
import statistics
import sys
from pathlib import Path

PREFILL, DISK = "8B plain: prefill", "8B plain: disk alone"
CONNECTOR = "8B plain: connector to memory"
# What is measured, the peers whose slowest it is divided by, and the least ratio that will do.
GOALS = [
    ("8B plain: shards to memory", [PREFILL], 0.98),
    ("8B plain: shards to memory", [CONNECTOR], 1),
    ("8B plain: .pt to memory", [PREFILL], 0.98),
    ("8B plain: .pt to memory", [CONNECTOR], 1),
    ("8B plain: shards to disk", [PREFILL, DISK], 0.97),
    ("8B plain: .pt to disk", [PREFILL, DISK], 0.97),
    ("8B plain: .pt to disk", ["8B plain: one at a time to disk"], 2.5),
    ("8B shared: shards to disk", ["8B shared: prefill"], 2.5),
    ("8B shared: shards to disk", ["8B shared: connector to disk"], 2),
    ("8B shared: shards to memory", ["8B shared: connector to memory"], 1),
    ("1.7B plain: fp8 to disk", ["1.7B plain: connector to disk"], 1.8),
    ("1.7B plain: fp8 to disk", ["1.7B plain: prefill"], None),
    ("1.7B plain: fp8 to memory", ["1.7B plain: prefill"], None),
    ("8B plain: no final state to memory", [PREFILL], 1.06),
    ("8B short: shards to memory", ["8B short: prefill"], None),
    ("8B longest: shards to memory", ["8B longest: prefill"], None),
    ("8B plain: int4 to disk", [PREFILL], 0.98),
    ("1.7B plain: int4 to disk", ["1.7B plain: prefill"], 0.95),
    ("8B shared: int4 to disk", ["8B shared: prefill"], 2.5),
    ("8B short: shards to disk", ["8B short: prefill"], 0.98),
    ("8B eight longest: shards to memory", ["8B eight longest: prefill"], 0.97),
    ("8B documents: int4 windows to disk", ["8B documents: prefill"], 0.98),
    ("8B plain: feed to a loader", [PREFILL], 0.95),
    ("8B plain: feed to a loader", ["8B plain: connector to a loader"], 1),
    ("8B shared: feed to a loader", ["8B shared: prefill"], 2),
    ("8B shared: feed to a loader", ["8B shared: connector to a loader"], 1),
]
BYTE_GOALS = [
    ("8B shared: shards to disk", "8B shared: connector to disk", 0.40),
    ("1.7B plain: fp8 to disk", "1.7B plain: connector to disk", 0.52),
    ("8B plain: int4 to disk", "8B plain: shards to disk", 0.31),
    ("8B shared: int4 to disk", "8B shared: connector to disk", 0.12),
    ("8B documents: int4 windows to disk", "8B documents: connector to memory", 0.03),
]
PANELS = {
    "8B, plain chats, to memory": {
        "hsdump": "8B plain: shards to memory",
        "vLLM's connector": CONNECTOR,
        "prefill, no capture": PREFILL,
    },
    "8B, plain chats, synced to disk": {
        "hsdump": "8B plain: .pt to disk",
        "one at a time": "8B plain: one at a time to disk",
        "the disk alone": DISK,
    },
    "8B, shared prefixes, synced to disk": {
        "hsdump": "8B shared: shards to disk",
        "vLLM's connector": "8B shared: connector to disk",
        "prefill, no capture": "8B shared: prefill",
    },
    "8B, shared prefixes, fed live": {
        "hsdump": "8B shared: feed to a loader",
        "vLLM's connector": "8B shared: connector to a loader",
        "prefill, no capture": "8B shared: prefill",
    },
}


def rates(results: dict) -> dict[str, list[float]]:
    return {
        name: [entry["tokens"] / entry["seconds"] for entry in entries]
        for name, entries in results["passes"].items()
    }


def table(results: dict) -> str:
    median = {name: statistics.median(values) for name, values in rates(results).items()}
    lines = ["| Case | Tokens/s, median | Lowest to highest |", "| --- | ---: | ---: |"]
    for name, values in sorted(rates(results).items()):
        lines.append(f"| {name} | {median[name]:,.0f} | {min(values):,.0f} to {max(values):,.0f} |")
    lines += ["", "| hsdump | Against | Ratio | Goal | |", "| --- | --- | ---: | ---: | --- |"]

    def add(name: str, peer: str, ratio: float, goal: float | None, sign: int = 1) -> None:
        verdict = "" if goal is None else "met" if sign * ratio >= sign * goal else "**missed**"
        lines.append(f"| {name} | {peer} | {ratio:.3f} | {goal or ''} | {verdict} |")

    for name, peers, goal in GOALS:
        if median.keys() >= {name, *peers}:
            peer = min(peers, key=median.__getitem__)
            add(name, peer.partition(": ")[2], median[name] / median[peer], goal)
    for name, peer, goal in BYTE_GOALS:
        if median.keys() >= {name, peer}:
            firsts = (results["passes"][key][0] for key in (name, peer))
            ours, theirs = (entry["bytes"] / entry["tokens"] for entry in firsts)
            add(name, f"bytes per token of {peer.partition(': ')[2]}", ours / theirs, goal, -1)
    if len(cache := results.get("cache_tokens", {})) == 2:
        name = f"KV cache, {cache['hsdump']:,} tokens"
        add(name, f"plain vLLM's {cache['plain']:,}", cache["hsdump"] / cache["plain"], 0.98)
    if len(starts := results.get("starts", {})) == 2:
        ours, theirs = (statistics.median(starts[key]) for key in ("first_shard", "first_answer"))
        peer = f"plain vLLM's first answer, {theirs:.0f} s; in seconds more"
        add(f"First shard, {ours:.0f} s", peer, ours - theirs, 10, -1)
    if memory := results.get("memory"):
        lines += ["", f"Host memory over a {memory['bytes'] / 1e9:.1f} GB dump:"]
        for label, slow in (("at the disk's own rate", False), ("at a tenth of it", True)):
            used = [size / 1e9 for _, size, slowed in memory["samples"] if slowed == slow] or [0]
            lines.append(f"- {label}: {min(used):.2f} to {max(used):.2f} GB")
    if memory := results.get("feed_memory"):
        used = [size / 1e9 for _, size in memory["samples"]] or [0]
        lines += ["", f"The feed, with a slow consumer: {min(used):.2f} to {max(used):.2f} GB"]
    lines += [
        "",
        f"{results['verified']} timed dumps verified; faults: {results['faults'] or 'none'}",
    ]
    return "\n".join(lines)


def chart(results: dict, path: Path) -> None:
    import matplotlib

    matplotlib.use("Agg")
    matplotlib.rcParams |= {"svg.fonttype": "none", "font.size": 10}
    from matplotlib import pyplot

    measured = rates(results)
    figure, axes = pyplot.subplots(2, 2, figsize=(9, 3.8), layout="constrained")
    for axis, (title, bars) in zip(axes.flat, PANELS.items(), strict=True):
        shown = {k: statistics.median(measured[v]) / 1000 for k, v in bars.items() if v in measured}
        colours = ["#1f6feb" if label.startswith("hsdump") else "#a8b1bb" for label in shown]
        axis.bar_label(axis.barh(list(shown), list(shown.values()), color=colours), fmt=" %.1fk")
        axis.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axis.set(xticks=[], ylim=(2.5, -0.6), xlim=(0, 1.2 * max(shown.values(), default=1)))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Tokens per second on one GPU; random weights, synthetic data", fontsize=9)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    print(table(saved))
    chart(saved, Path(sys.argv[2]))
