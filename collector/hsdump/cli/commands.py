"""What each command does with its settings: call one function, and print the result.

Each returns the exit status. Imports wait until a command runs, so that `--help` is quick.
"""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import sys
from argparse import Namespace
from collections import Counter
from typing import TYPE_CHECKING

import hsdump
from hsdump.common.terminal import log, printable, without_keys

if TYPE_CHECKING:
    from hsdump.engines.vllm.serving import ServeConfig
    from hsdump.jobs.feed.options import FeedConfig
    from hsdump.jobs.send.options import SendConfig
    from hsdump.training.options import TrainConfig

SHOWN_FAULTS = 10


def run(config: hsdump.SubmitConfig, args: Namespace) -> int:
    from hsdump.jobs.bill import project
    from hsdump.jobs.dump_stage import report

    result = hsdump.run(config.run_config)
    status = report(result, strict=config.strict)
    if (config.limit or config.draws) and result.costs and config.input_file:
        sys.stdout.flush()  # counting a large input takes a while
        if bill := project(config, result.costs):
            print(bill)
    return status


def plan(config: hsdump.SubmitConfig, args: Namespace) -> int:
    from hsdump.common.options import ModelOptions
    from hsdump.prepare.plan.losses import TooMuchLostError
    from hsdump.prepare.plan.report import describe_plan, plan_as_json, report_plan

    loss = None
    try:
        report = hsdump.plan(config.run_config)
    except TooMuchLostError as error:  # the plan is written, so its report still helps
        report, loss = report_plan(config.output_dir, config.part(ModelOptions)), error
    print(json.dumps(plan_as_json(report)) if args.json else describe_plan(report))
    if loss:
        raise loss
    status = report.status
    if status.rows == status.skipped + status.invalid:
        log("error: no row could be planned" + ("" if status.rows else ": the input has no rows"))
        return 1
    if config.strict and status.invalid:
        log(f"error: --strict, and {status.invalid:,} invalid; `hsdump status --rows` lists them")
        return 1
    return 0


def submit(config: hsdump.SubmitConfig, args: Namespace) -> int:
    from hsdump.store.dump.status import describe

    submission = hsdump.submit(config, dry_run=args.dry_run)
    status, script = submission.status, submission.script
    (log if args.dry_run else print)(describe(status))
    if status.rows == status.skipped + status.invalid:
        log("error: no row could be planned, so nothing was submitted")
        return 1
    if config.strict and status.invalid:
        log(f"error: --strict, and {status.invalid:,} rows are invalid, so nothing was submitted")
        return 1
    if not submission.num_tasks:
        log("Nothing is left to dump, so nothing was submitted.")
    elif not args.dry_run:
        arrays = [(submission, "")]
        if submission.regenerating:
            arrays = [(submission.regenerating, ", to regenerate"), (submission, ", to dump then")]
        for array, purpose in arrays:
            print(f"Submitted job {array.job_id}, tasks 0-{array.num_tasks - 1}{purpose}.")
        log(f"Follow it with: hsdump status --watch {shlex.quote(str(config.output_dir))}")
    elif sys.stdout.isatty():
        print(printable(script, keep="\n\t"), end="")
    else:
        sys.stdout.buffer.write(os.fsencode(script))
    return 0


def train(config: TrainConfig, args: Namespace) -> int:
    result = hsdump.train(config)
    if config.dry_run:
        print(printable(without_keys(shlex.join(result.trainer_args), result.trainer_args)))
    elif result.servable:
        log(f"{result.servable} holds the drafter of {result.checkpoint}. Serve it with:")
        print(printable(shlex.join(result.serve_command)), flush=True)
        log(f"Or measure and prove it: hsdump score {shlex.quote(str(result.output_dir))}")
    return 0


def score(config: hsdump.ScoreConfig, args: Namespace) -> int:
    from hsdump.jobs.score.report import describe_score

    result = hsdump.score(config)
    print(json.dumps(dataclasses.asdict(result)) if args.json else describe_score(result))
    if result.exit_status:
        log(f"error: the proof of the round did not pass: {result.proof.reason}")
    return result.exit_status


def feed(config: FeedConfig, args: Namespace) -> int:
    from hsdump.jobs.feed.feed import feed

    feed(config)
    return 0


def select(config: hsdump.SelectConfig, args: Namespace) -> int:
    result = hsdump.select(config)
    chosen = sum(view.conversations for view in result.views)
    lines = [f"Chose {chosen:,} of {result.planned:,} planned conversations."]
    lines += [f"  {flag} left out {count:,}" for flag, count in result.left_out.items()]
    lines += [
        f"{view.root}: {view.conversations:,} with {view.tokens:,} tokens, "
        f"{view.trained_tokens:,} of them trained"
        for view in result.views
    ]
    print("\n".join(map(printable, lines)))
    return 0


def export(config: hsdump.ExportConfig, args: Namespace) -> int:
    result = hsdump.export(config)
    for message in result.damaged[:SHOWN_FAULTS]:
        log(f"error: {message}")
    lines = [
        f"Exported {result.exported:,} of {result.planned:,} conversations ({result.added:,} new)."
    ]
    details = {failure.reason: failure.detail for failure in result.failures.values()}
    for reason, count in Counter(failure.reason for failure in result.failures.values()).items():
        lines.append(f"  {count:,} failed with {reason}, such as: {printable(details[reason])}")
    if result.damaged:
        repair = f"hsdump verify --repair {shlex.quote(str(config.dump))}"
        lines.append(
            f"  Damaged units left out: {len(result.damaged):,}. Run `{repair}`, dump them again, "
            "then export again."
        )
    elif result.exported + len(result.failures) < result.planned:
        lines.append("  The source is not finished. The same command adds what it gains.")
    print(printable("\n".join([*lines, result.advice]), keep="\n"))
    return 0 if result.complete else 1


def vocab(config: hsdump.VocabConfig, args: Namespace) -> int:
    result = hsdump.vocab(config)
    lines = [
        f"These {len(result.token_ids):,} tokens cover {result.coverage:.2%} of the trained ones.",
        *(f"Wrote {path}" for path in result.files),
        result.advice.text(),
    ]
    print(printable("\n".join(lines), keep="\n"))
    return 0


def serve(config: ServeConfig, args: Namespace) -> int:
    from hsdump.engines.vllm.serving import server_process

    command, environment = server_process(config)
    if config.no_final_state:
        log("With --no-final-state this server skips blocks: it can dump, but not generate.")
    os.execve(command[0], command, environment)


def send(config: SendConfig, args: Namespace) -> int:
    from hsdump.jobs.send.send import send
    from hsdump.store.dump.status import describe_note

    result = send(config)
    outcomes = [f"{count:,} {name}" for name, count in sorted(result.rows.items()) if count]
    print(f"{result.rows.total():,} rows: {', '.join(outcomes) or 'the input is empty'}.")
    for note, count in result.notes.items():
        print(printable(f"{describe_note(note, count)} First: {result.examples[note]}"))
    if result.missing_files:
        print(f"{result.missing_files:,} input files were missing.")
    if not result.complete:
        log("Rows remain or failed. The same command takes them up again.")
    elif not result.rows["dumped"] + result.rows["dumped before"]:
        log("error: no row could be dumped")
    else:
        return 0
    return 1


def generate(config: hsdump.GenerateConfig, args: Namespace) -> int:
    summary = hsdump.generate(config)
    print(json.dumps(dataclasses.asdict(summary)))
    return summary.exit_status(strict=config.strict)


def batch(config: hsdump.BatchConfig, args: Namespace) -> int:
    summary = hsdump.batch(config)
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


def readout(config: hsdump.ReadoutConfig, args: Namespace) -> int:
    summary = hsdump.readout(config)
    print(json.dumps(dataclasses.asdict(summary)))
    return summary.exit_status(strict=config.strict)
