"""Chooses the model that a drafter is scored on, and refuses a drafter of another."""

import os
from pathlib import Path

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import ModelFacts
from hsdump.common.outages import is_folder
from hsdump.common.weights import absolute_model, recall_hashes, weights_revision
from hsdump.jobs.generate.config import JobOptions
from hsdump.jobs.generate.endpoint import served_model
from hsdump.jobs.score.drafter import Drafter
from hsdump.jobs.score.options import ScoreConfig
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.training.record import TargetModel, hub_commit
from hsdump.training.trainers.launch import VLLM_LAYERS

_OVERRULE = "To score it there anyway, pass --allow-other-target"


def choose_target(config: ScoreConfig, drafter: Drafter, dump: Dump | None) -> TargetModel:
    """Take --model, else the server's, else the dump's, else the one that the drafter names."""
    own, target = _trained_for(drafter), _of_dump(dump) if dump else None
    named = config.model or (served_model(config.part(JobOptions)) if config.base_url else None)
    if named:
        target = _named(named, config.revision, own or target)
    elif own and (not target or own.has_weights_of(target)):
        target = own  # which may be a copy with its adapter merged
    if not target and not drafter.is_whole_model:
        raise UsageError(f"{drafter.path} does not say which model it is for: give --model")
    target = target or _named(drafter.path, config.revision, None)
    changes = {"commit": config.revision or target.commit}
    if adapter := config.lora_path:
        changes |= {"adapter": adapter, "adapter_revision": weights_revision(adapter)}
    target = target.model_copy(update=changes)
    if own and not own.has_weights_of(target) and not config.allow_other_target:
        other = "its present weights or adapter" if own.model == target.model else target.model
        raise UsageError(f"{drafter.path} was trained for {own.model}, not {other}. {_OVERRULE}")
    return target


def require_fit(drafter: Drafter, target: ModelFacts) -> None:
    """Refuse a drafter whose sizes are not the target's."""
    decoder, config = drafter.decoder, drafter.config
    sizes = {"vocabulary": (decoder.get("vocab_size"), target.vocab_size)}
    if not drafter.is_whole_model:
        width = config.get("target_hidden_size") or decoder.get("hidden_size")
        sizes["hidden size"] = width, target.hidden_size
    layers = config.get(VLLM_LAYERS) or config.get("aux_hidden_state_layer_ids") or [0]
    faults = [f"its {what} is {a}, not {b}" for what, (a, b) in sizes.items() if a and a != b]
    if max(layers) > target.num_layers:
        faults.append(f"it reads layer {max(layers)}, and the model has {target.num_layers}")
    if faults:
        raise UsageError(
            f"{drafter.path} is a drafter for another model than {target.name}: {faults[0]}"
        )


def _trained_for(drafter: Drafter) -> TargetModel | None:
    if drafter.record:
        return drafter.record.target
    verifier = drafter.config.get("speculators_config", {}).get("verifier", {})
    name = verifier.get("name_or_path")
    is_gone = name and os.path.isabs(name) and not is_folder(name)  # a path on another machine
    return _named(name, None, None) if name and not is_gone else None


def _named(model: str, commit: str | None, known: TargetModel | None) -> TargetModel:
    """Describe a model by its name. If it is the `known` one, it gets its adapter and flags."""
    model = absolute_model(model)
    is_here = is_folder(model) or not model.startswith(("/", "."))
    try:
        revision = weights_revision(model, commit) if is_here else None
    except ValueError:  # no name that the hub could have
        revision = None
    plain = TargetModel(
        model=model, commit=commit, adapter=None, revision=revision, adapter_revision=None
    )
    if not known:
        return plain
    if known.model == model and not commit:
        return known
    moved = known.model_copy(update={"model": model, "commit": commit, "revision": revision})
    return moved if moved.has_weights_of(known) else plain


def _of_dump(dump: Dump) -> TargetModel:
    settings, engine = dump.settings, EngineRecord.load(dump.root)
    revision = settings.revision or (engine.revision if engine else None)
    if Path(settings.model).is_dir():  # its weights may have changed since
        recall_hashes(dump.root)
        revision = weights_revision(settings.model)
    return TargetModel(
        model=settings.model,
        commit=hub_commit(settings.model, revision),
        adapter=settings.lora_path,
        revision=revision,
        adapter_revision=settings.lora,
        vllm_flags=engine.server_flags(settings.max_seq_len) if engine else {},
    )
