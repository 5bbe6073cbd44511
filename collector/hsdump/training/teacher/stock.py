"""The teacher of a stock trainer, which reads a dump in its own format without `hsdump train`.

Where it would get the teacher wrong from the model itself, the dump gets a teacher folder, which
the trainer's flags name. Where no folder can make it right, the dump has no flags.
"""

from dataclasses import replace
from pathlib import Path

from hsdump.common.outages import raise_if_outage
from hsdump.common.weights import weights_revision
from hsdump.dataset.teacher.target import TargetFiles, Teacher, has_norm
from hsdump.dataset.teacher.weight_files import UnreadableWeightsError
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.settings import DumpSettings
from hsdump.training.record import TargetModel, hub_commit
from hsdump.training.teacher import proof
from hsdump.training.teacher.flaw import STOCK_TEACHER, TeacherFlaw
from hsdump.training.teacher.folder import (
    EMBEDDINGS_KEY,
    HEAD_KEY,
    is_plain,
    is_teacher_folder,
    one_writer,
    write_teacher_folder,
)


def find_flaw(settings: DumpSettings, engine: EngineRecord) -> TeacherFlaw | None:
    """Say what the format's trainer would get wrong. Raises UnreadableWeightsError."""
    if settings.format == "shards":
        return None
    if settings.trainer_applies_norm and not settings.layers:
        return TeacherFlaw(what="give MTP the state before the norm, and vLLM gives the one after")
    if settings.trainer_applies_norm and not is_plain(engine.norm):
        return TeacherFlaw(what="apply a Llama's final norm, which is not this model's")
    target = _target_of(settings, engine)
    files = TargetFiles(target.model, target.commit, target.adapter)
    teacher = files.teacher()
    if engine.overrides.get("--load-format") == "dummy":  # for timing; there is no right teacher
        return None
    try:
        proof.prove_head(teacher, target, engine)
    except proof.TeacherError:
        return TeacherFlaw(what=f"read a head from {target.model} that is not the dump's")
    scale_fits = teacher.scale == 1 or settings.trainer_applies_norm  # whose weight can carry it
    if settings.final_state and (teacher.cap or teacher.bias is not None or not scale_fits):
        return TeacherFlaw(what="lose the scale, the soft cap or the bias of the model's logits")
    mendable = _mendable_flaw(settings, engine, target, files, teacher)
    return TeacherFlaw(what=mendable, has_folder=True) if mendable else None


def mend_stock_teacher(root: Path, settings: DumpSettings) -> None:
    """Record any flaw in the dump, and write the teacher folder if that makes it right."""
    engine, folder = EngineRecord.load(root), root / STOCK_TEACHER
    if not engine:
        return
    flaw = TeacherFlaw.load(root)
    if flaw and flaw.has_folder and is_teacher_folder(folder):
        return
    try:
        flaw = find_flaw(settings, engine)
    except UnreadableWeightsError as error:
        raise_if_outage(error, settings.model)
        return  # what a machine with the model has found still holds
    if not flaw:
        (root / TeacherFlaw.file_name).unlink(missing_ok=True)
        return
    if flaw.has_folder:
        with one_writer(root):
            if not is_teacher_folder(folder):
                _write_folder(folder, settings, engine)
    flaw.save(root, replace=True)


def _target_of(settings: DumpSettings, engine: EngineRecord) -> TargetModel:
    revision = settings.revision or engine.revision
    return TargetModel(
        model=settings.model,
        commit=hub_commit(settings.model, revision),
        adapter=settings.lora_path,
        revision=revision,
        adapter_revision=settings.lora,
    )


def _mendable_flaw(
    settings: DumpSettings,
    engine: EngineRecord,
    target: TargetModel,
    files: TargetFiles,
    teacher: Teacher,
) -> str | None:
    if files.is_adapted():
        return "read the embeddings and the head without the LoRA adapter"
    if teacher.was_quantized:
        return "read a quantized head without its scales"
    if target.commit and weights_revision(target.model) != target.commit:
        return "read the model's latest revision, which may not be the dump's"
    if settings.trainer_applies_norm and engine.norm:
        if not has_norm(files.norms()[:1], engine.norm):
            return "apply the final norm's weight as it is stored, and not as the model does"
        return "lose the scale of the model's logits" if teacher.scale != 1 else None
    names, is_nested = files.weights.names, "text_config" in files.config
    is_found = {
        "specforge": files.weights.has_index and HEAD_KEY in names and not is_nested,
        "specforge-dflash": HEAD_KEY in names or files.config.get("tie_word_embeddings"),
    }
    if settings.format in is_found and not (is_found[settings.format] and EMBEDDINGS_KEY in names):
        return "not find the embeddings and the head in the model's files"
    return None


def _write_folder(folder: Path, settings: DumpSettings, engine: EngineRecord) -> None:
    target = _target_of(settings, engine)
    files = TargetFiles(target.model, target.commit, target.adapter)
    teacher, norm = files.teacher(), engine.norm
    if norm and settings.trainer_applies_norm:
        norm = norm.model_copy(update={"weight": norm.weight * teacher.scale})
    write_teacher_folder(folder, files, replace(teacher, scale=1), norm)
