import argparse

from hsdump.cli.flags import add_flags, read_flags
from hsdump.jobs.generate.config import BatchConfig

PASSES_UNKNOWN_FLAGS = True  # `vllm run-batch` takes the engine's flags among its own


def configure(parser: argparse.ArgumentParser) -> None:
    aliases = {"input_file": "-i", "output_file": "-o", "host": "--url"}
    add_flags(parser, BatchConfig, aliases=aliases)
    parser.epilog = "Any other flag goes to the vLLM server that --model starts."


def execute(args: argparse.Namespace) -> int:
    config = read_flags(args, BatchConfig)
    from hsdump.jobs.generate.batch import batch

    summary = batch(config)
    counts, seconds = summary.counts, max(1, int(summary.seconds))
    errors = summary.failed + counts.get("error_rows", 0)
    print(f"Ran {summary.submitted} rows in {summary.seconds:.1f} s, {errors} with an error.")
    if "tokens_in" in counts:
        print(
            f"Tokens in: {counts['tokens_in']} ({counts['tokens_in'] // seconds}/s). "
            f"Tokens out: {counts['tokens_out']} ({counts['tokens_out'] // seconds}/s)."
        )
    print(f"The output answers {summary.done} of {summary.rows} rows.")
    return summary.exit_status()
