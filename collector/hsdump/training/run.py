"""One start of a trainer: its rows, its teacher, and the record that ties it to earlier starts."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as distributed
import xxhash

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.common.weights import absolute_model, recall_hashes, same_weights, weights_revision
from hsdump.dataset.teacher.target import TargetFiles
from hsdump.dataset.teacher.weight_files import UnreadableWeightsError
from hsdump.store.dump.engine_record import EngineRecord, logged_engines
from hsdump.store.dump.view import ViewRecord
from hsdump.training.data import TrainingData
from hsdump.training.options import TrainConfig
from hsdump.training.pieces import choose_pieces
from hsdump.training.record import (
    HSDUMP_FOLDER,
    VALIDATION_VIEW,
    RunRecord,
    SourceCounts,
    TargetModel,
    hub_commit,
)
from hsdump.training.rows import (
    choose_split,
    kept_rows,
    require_complete,
    usable_rows,
)
from hsdump.training.samples import Samples
from hsdump.training.split import Rows, SavedSplit, Split
from hsdump.training.teacher import proof
from hsdump.training.teacher.folder import (
    TeacherFolder,
    is_teacher_folder,
    one_writer,
    write_teacher_folder,
)
from hsdump.training.trainers.launch import Launch, Reach


class TrainingRun:
    """What an adapter gets to run its trainer with.

    Making one writes nothing, and raises UsageError for a start that would go wrong. Every rank
    makes its own.
    """

    def __init__(self, config: TrainConfig, data: TrainingData, launch: Launch) -> None:
        self.config, self.data, self.launch = config, data, launch
        self.folder = launch.output / HSDUMP_FOLDER
        self.has_begun = False  # whether the trainer has built its drafter and taken its samples
        self._proves = launch.takes_steps and not config.skip_proofs
        self._source = data.open(launch.layers)
        self.engine = self._find_engine()
        self.target = self._choose_target()
        self._resumed_teacher: Path | None = None
        self._earlier = self._follow_record()
        if launch.takes_steps:
            self._rows, self._split = self._choose_rows()

    @cached_property
    def teacher(self) -> TeacherFolder:
        """The teacher folder, written if need be, and with its head proven against the dump."""
        key = xxhash.xxh3_64_hexdigest(repr((self.target, self._is_mtp, self._proves)).encode())
        path = self._resumed_teacher or self.folder / f"teacher-{key[:8]}"
        with one_writer(self.folder):
            if not is_teacher_folder(path):
                self._write_teacher(path)
        folder = TeacherFolder.open(path)
        if self._proves:
            proof.prove_head(folder.teacher, self.target, self.engine)
        return folder

    def prove(self, theirs: proof.TrainerTeacher, last_state: str) -> None:
        """Stop unless the trainer's own teacher is the target's."""
        if not self._proves:
            return
        width = self.data.settings.hidden_size
        item, expected = proof.proof_item(self.engine, last_state, len(self.launch.layers), width)
        proof.prove_trainer(self.config.trainer, theirs, self.teacher.teacher, item, expected)
        against = "engine's own log-probabilities"
        if not proof.known_state(self.engine):
            against = "model's files, since the dump has no known state"
        log(f"{self.config.trainer} passed the proof of the teacher, against the {against}.")

    def samples(
        self, last_state: str | None, reach: Reach, draft_vocab_size: int
    ) -> tuple[Samples, Samples]:
        """Return the samples to train on and to validate on, and record the run.

        Every rank must call this at the same point, once its drafter is built and proven.
        """
        if distributed.is_initialized():  # the dump may be growing, so rank 0 decides for all
            choice: list[Any] = [self._source.indexes, self._split]
            distributed.broadcast_object_list(choice)
            indexes, self._split = choice
            if not all(map(np.array_equal, indexes, self._source.indexes)):
                self._source = self.data.open(self.launch.layers, only=indexes)
        train, validation = self._split.train, self._split.validation
        used = np.zeros(len(self._source), bool)
        used[train] = used[validation] = True
        pieces = choose_pieces(self._source, used, self.launch, reach, self.config.window)
        if not distributed.is_initialized() or distributed.get_rank() == 0:
            self._save_record(draft_vocab_size)
        self.has_begun = True
        samples = Samples(self._source, pieces, last_state)
        return samples.of_conversations(train), samples.of_conversations(validation)

    @property
    def validates(self) -> bool:
        return self.launch.takes_steps and len(self._split.validation) > 0

    @property
    def _is_mtp(self) -> bool:
        return self.launch.algorithm == "mtp"

    def _find_engine(self) -> EngineRecord | None:
        """Return the first engine's record, with the known state of any engine that has one."""
        records = [EngineRecord.load(dump.root) for dump in self.data.dumps]
        records += [self._source.feed.info.engine] if self._source.feed else []
        records += [each for dump in self.data.dumps for each in logged_engines(dump.root).values()]
        first = next(filter(None, records), None)
        proven = next(filter(proof.known_state, records), None)
        return first.model_copy(update={"proofs": proven.proofs}) if first and proven else first

    def _choose_target(self) -> TargetModel:
        """Take the dump's model, or one that the user names, which may have the adapter merged."""
        settings, named = self.data.settings, self.launch.model
        for dump in self.data.dumps:
            recall_hashes(dump.root)
        revision = settings.revision or (self.engine.revision if self.engine else None)
        model = settings.model
        if named and not is_teacher_folder(named):  # which a trainer's saved settings name
            model = absolute_model(named)
        is_own = model == settings.model
        adapts = settings.lora and (is_own or same_weights(weights_revision(model), revision))
        return TargetModel(
            model=model,
            commit=hub_commit(model, revision) if is_own else None,
            adapter=settings.lora_path if adapts else None,
            revision=revision,
            adapter_revision=settings.lora,
            vllm_flags=self.engine.server_flags(settings.max_seq_len) if self.engine else {},
            trust_remote_code=self.launch.trust_remote_code,
        )

    def _follow_record(self) -> SavedSplit:
        """Check the record of the checkpoint that the run starts from, and return its split."""
        own, start = RunRecord.load(self.folder), self.launch.start
        if own and own.trainer != self.config.trainer:
            raise UsageError(f"{self.launch.output} is a run of {own.trainer}: use another folder")
        folder = RunRecord.folder_for(Path(start.path)) if start else None
        record = RunRecord.load(folder) if folder else None
        if not (start and folder and record):
            return SavedSplit.empty()
        if start.resumes:
            if not record.target.has_weights_of(self.target):
                raise UsageError(
                    f"{start.path} was trained for other weights or another adapter than those of "
                    f"{self.data.root}, so it cannot be resumed. Name its own dump, or "
                    f"{self.launch.how_to_go_on}"
                )
            self._resumed_teacher = Path(os.path.normpath(folder / record.teacher))
        return SavedSplit.load(folder)

    def _choose_rows(self) -> tuple[Rows, Split]:
        source, launch = self._source, self.launch
        require_complete(source, self.config)
        rows = Rows.of(source)
        used = kept_rows(rows, usable_rows(source, launch), launch, self._earlier)
        num_first = sum(map(len, source.indexes[: len(self.data.members)]))
        given = np.arange(len(source)) >= num_first
        return rows, choose_split(rows, used, given, self.config, launch, self._earlier)

    def _write_teacher(self, path: Path) -> None:
        target = self.target
        try:
            files = TargetFiles(target.model, target.commit, target.adapter)
            teacher = files.teacher()
            if self._proves:
                proof.prove_head(teacher, target, self.engine)
                is_own = target.model == self.data.settings.model
                proof.prove_files(files, target, self.engine, is_own)
            write_teacher_folder(
                path,
                files,
                teacher,
                self.engine.norm if self.engine else None,
                with_mtp=self._is_mtp,
                trust_remote_code=target.trust_remote_code,
            )
        except UnreadableWeightsError as error:
            raise UsageError(
                f"{error}. The teacher needs the target's config, embeddings, norm and head: name "
                "a copy of the model, with any adapter merged, in the trainer's own setting"
            ) from None

    def _save_record(self, draft_vocab_size: int) -> None:
        rows, split, launch = self._rows, self._split, self.launch
        count = len(rows.source_names)
        trained = np.bincount(rows.sources[split.train], minlength=count).tolist()
        held = np.bincount(rows.sources[split.validation], minlength=count).tolist()
        split.as_saved(rows, self._earlier).save(self.folder)
        self._save_validation_view()
        RunRecord(
            trainer=self.config.trainer,
            algorithm=launch.algorithm,
            target=self.target,
            layers=launch.layers,
            draft_vocab_size=draft_vocab_size,
            teacher=os.path.relpath(self.teacher.path, self.folder),
            dump=str(self.data.root),
            sources={
                name: SourceCounts(train=one, validation=other)
                for name, one, other in zip(rows.source_names, trained, held, strict=True)
                if one or other
            },
            unservable=launch.unservable,
        ).save(self.folder, replace=True)
        log(f"Training on {sum(trained):,} conversations, and validating on {sum(held):,}.")

    def _save_validation_view(self) -> None:
        root, members = self.folder / VALIDATION_VIEW, []
        held = np.zeros(len(self._source), bool)
        held[self._split.validation] = True
        for member, plan in self._source.members():
            assert member.indexes is not None
            own, held = np.split(held, [len(member.indexes)])
            if own.any():
                members.append((replace(member, indexes=member.indexes[own]), plan))
        if members:
            ViewRecord.of(members, root).save(root, replace=True)
        else:
            (root / ViewRecord.file_name).unlink(missing_ok=True)
