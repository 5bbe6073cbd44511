"""Opening a job's folder of replies: checking its settings, and planning its input's rows."""

import base64
import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from hsdump.common.commit import make_file, remove_dead_temps, storage_errors
from hsdump.common.errors import UsageError
from hsdump.common.outages import is_folder, list_folder
from hsdump.common.weights import hashes_of, keep_hashes, recall_hashes, weights_revision
from hsdump.jobs.generate.answerer import Answerer
from hsdump.jobs.generate.migration import import_journal, journal_path
from hsdump.jobs.generate.output import progress_path, require_other_files
from hsdump.jobs.generate.rows import Row
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump.names import PLAN
from hsdump.store.dump.plan import building, commit_part, part_folder
from hsdump.store.replies import folder as layout
from hsdump.store.replies.folder import ReplyFolder, folder_of, pack
from hsdump.store.replies.records import ADAPTER, AFRESH, WEIGHTS, ReplyPlan, ReplyRecord

CRASH = "crash"  # the reason of a row that killed a server by itself
# Units grow from two rows to these sizes, so that a small input still has some for every worker.
UNIT_ROWS, UNIT_CHARS = 256, 16 * 2**20

MakeAnswerer = Callable[[ReplyRecord | None], Answerer]


def open_job(
    make_answerer: MakeAnswerer, sources: Sequence[Source], output: Path, *, overwrite: bool
) -> tuple[Answerer, ReplyFolder]:
    """Begin or resume a job. Any number of processes may do so at once.

    Without `sources`, the job keeps its plan.
    """
    root = folder_of(output)
    stored = _stored_record(sources, output, overwrite)
    answerer = make_answerer(stored)
    wanted = whole_record(answerer, root)
    if stored and (message := stored.conflict(wanted, output)):
        if _has_outcomes(output) or not sources:
            raise UsageError(message)
        return open_job(make_answerer, sources, output, overwrite=True)
    choice = {"fingerprints": [source.fingerprint for source in sources]} | answerer.choice()
    choice = json.loads(json.dumps(choice))  # as it is once it is stored
    remove_dead_temps(root)
    folder = None if overwrite else ReplyFolder(output)
    while not folder or (sources and not _covers(folder, choice)):
        with building(root) as temp:
            plan = ReplyPlan(identity=os.urandom(8).hex(), input=choice)
            _write_plan(temp, plan, answerer.rows(sources, plan, temp), folder)
            if not folder:  # only now, so that a wrong input costs nothing
                _discard(output)
            make_file(output)  # before the record: see `_stored_record`
            wanted.save(root)
            _require_same_record(wanted, output)
            commit_part(temp, part_folder(root, folder.num_plans if folder else 0))
        folder = ReplyFolder(output)
    stored = _require_same_record(wanted, output)
    # Add what was not known: release 0.1 recorded no weights, and a hub's may come after the plan.
    facts = wanted.facts | {name: value for name, value in stored.facts.items() if value}
    whole = stored.model_copy(update={"facts": facts, "flags": stored.flags or wanted.flags})
    if whole != stored:
        whole.save(root, replace=True)
    keep_hashes(root, hashes_of(answerer.served, answerer.options.lora_path))
    return answerer, folder


def whole_record(answerer: Answerer, root: Path) -> ReplyRecord:
    """Return the command's record, with the model and its weights."""
    record, options = answerer.record(), answerer.options
    recall_hashes(root)
    record.settings |= options.model_dump(include={"revision", "lora"}) | {"model": answerer.served}
    record.settings = json.loads(json.dumps(record.settings))  # as it is once it is stored
    is_here = is_folder(answerer.served) or not os.path.isabs(answerer.served)
    with contextlib.suppress(ValueError):  # a server may give its model any name
        weights = weights_revision(answerer.served, options.revision) if is_here else None
        record.facts[WEIGHTS] = weights
    if options.lora_path and is_folder(options.lora_path):
        record.facts[ADAPTER] = weights_revision(options.lora_path)
    return record


def _covers(folder: ReplyFolder, choice: dict[str, Any]) -> bool:
    """Whether the plan is for this input, and no damaged file of replies has been removed."""
    return (
        folder.plan.input == choice and _present(folder, folder.plan.earlier) == folder.plan.earlier
    )


def _present(folder: ReplyFolder, names: list[str]) -> list[str]:
    folders = {(folder.root / name).parent for name in names}
    listed = {parent / name for parent in folders for name in list_folder(parent)}
    return [name for name in names if folder.root / name in listed]


def _require_same_record(wanted: ReplyRecord, output: Path) -> ReplyRecord:
    stored = ReplyRecord.load(folder_of(output)) or wanted
    if message := stored.conflict(wanted, output):
        raise UsageError(message)
    return stored


def _stored_record(sources: Sequence[Source], output: Path, overwrite: bool) -> ReplyRecord | None:
    """Refuse an output that is not this job's to write. Return the record of a job to resume."""
    require_other_files(sources, output)
    if overwrite:
        return None
    import_journal(output)
    # In this order, since another process may be beginning the job right now.
    has_lines, root = output.exists() and output.stat().st_size, folder_of(output)
    stored = ReplyRecord.load(root) if ReplyRecord.file_name in list_folder(root) else None
    if not stored and (has_lines or ReplyFolder(output).committed_files()):
        if ReplyRecord.file_name in list_folder(root):
            return _stored_record(sources, output, overwrite)
        raise UsageError(
            f"{output} exists, with no record in {root} to resume. Restore that, {AFRESH}"
        )
    if stored:
        # Only the file server can tell that this succeeds, and so that the user has removed it.
        with storage_errors(output), contextlib.suppress(FileExistsError):
            output.resolve().open("xb").close()
            _discard(output)
            return None
    return stored


def _has_outcomes(output: Path) -> bool:
    folder = ReplyFolder(output)
    return bool(output.stat().st_size or folder.logs or folder.committed_files())


def _discard(output: Path) -> None:
    root = folder_of(output)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(root / PLAN)
    own = layout.FROM_JOURNAL, layout.WRITTEN, ReplyRecord.file_name
    for path in (output.resolve(), journal_path(output), progress_path(output)):
        path.unlink(missing_ok=True)
    for name in own:
        (root / name).unlink(missing_ok=True)


def _write_plan(
    temp: Path, plan: ReplyPlan, rows: Iterable[Row], before: ReplyFolder | None
) -> None:
    """Put the rows that `before` has not answered into units. The others must be unchanged."""
    answered = _Answered(before, plan)
    unit: list[str] = []
    with (temp / layout.ROWS).open("wb") as units, (temp / layout.UNUSABLE).open("wb") as unusable:
        for row in rows:
            plan.rows_by_file[row.file] += 1
            if answered.take(row):
                continue
            if row.error:
                outcome = row.unanswered(row.error.status, row.error.reason, row.error.detail)
                plan.settled.add(outcome)
                unusable.write(pack([vars(outcome)]))
                continue
            row.has_crashed = row.index in answered.crashed
            unit.append(json.dumps(vars(row), default=_as_data_url))
            if len(unit) >= min(len(plan.units) + 2, UNIT_ROWS) or sum(map(len, unit)) > UNIT_CHARS:
                _add_unit(units, plan, unit)
                unit = []
        if unit:
            _add_unit(units, plan, unit)
    if before and answered.digest:
        raise UsageError(
            f"rows that {before.output} answers have changed, moved or left the input, or are not "
            f"drawn now. Restore them (new rows go at the end), {AFRESH}"
        )
    plan.settled.rows = plan.settled.statuses.total()
    (temp / layout.PLAN_FILE).write_text(plan.model_dump_json())


def _add_unit(file: BinaryIO, plan: ReplyPlan, lines: list[str]) -> None:
    plan.units.append((file.tell(), file.write(layout.pack_lines(lines)), len(lines)))


def _as_data_url(image: Any) -> str:
    return f"data:image/*;base64,{base64.b64encode(image).decode()}"


class _Answered:
    """The rows that earlier plans have settled. Their files and counts go into the new `plan`."""

    def __init__(self, folder: ReplyFolder | None, plan: ReplyPlan) -> None:
        self._indexes = layout.IndexSet()
        self.digest = 0  # of those that the input has not shown again, in any order
        self.crashed: set[int] = set()
        if not folder:
            return
        for unit in list(folder.logs):
            folder.commit(unit)
        plan.earlier = _present(folder, folder.committed_files())
        for outcome in folder.read(plan.earlier):
            if outcome.is_final:
                self._indexes.add(outcome.index)
                self.digest ^= outcome.digest
                plan.settled.add(outcome)
            elif outcome.reason == CRASH:
                self.crashed.add(outcome.index)

    def take(self, row: Row) -> bool:
        if row.index in self._indexes:
            self.digest ^= row.digest
        return row.index in self._indexes
