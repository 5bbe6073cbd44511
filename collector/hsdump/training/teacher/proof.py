"""The proof of the teacher, in two links.

First, the head that hsdump read from the target's files must turn a known state into the
log-probabilities that the engine gave for it. Then the trainer's own teacher, given that state the
way it is given every sample, must agree with that head.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from hsdump.common.dtypes import ELEMENTS
from hsdump.common.errors import HsdumpError
from hsdump.common.weights import same_weights, weights_revision
from hsdump.dataset.dataset import Item
from hsdump.dataset.teacher.target import TargetFiles, Teacher, has_norm
from hsdump.store.dump.engine_record import EngineRecord, KnownState
from hsdump.store.states.layout import PRE
from hsdump.training.record import TargetModel

COMPARED_TOKENS = 2048  # of the trainer's vocabulary, evenly spaced
LEAST_TOLERANCE = 0.002  # of a log-probability
QUANTIZED_STEP = 0.125  # an engine may also quantize the state that enters a quantized head
_OTHER_WEIGHTS = "the head has other weights, as of another revision or without the adapter"


class TeacherError(HsdumpError):
    def __init__(self, subject: str, found: str, cause: str) -> None:
        super().__init__(
            f"{subject} fails the proof of the teacher: {found}. The likely cause: {cause}. "
            "Nothing was trained; --skip-proofs trains anyway"
        )


class TrainerTeacher(NamedTuple):
    """The teacher inside a trainer's model."""

    logits: Callable[[Item], torch.Tensor]  # [T, V'], through the sample that the trainer gets
    head: torch.Tensor  # [V', H]
    token_ids: torch.Tensor | None = None  # the V' tokens, if they are not all of the target's


def known_state(engine: EngineRecord | None) -> KnownState | None:
    return engine.proofs.known_state if engine and engine.proofs else None


def prove_files(
    files: TargetFiles, target: TargetModel, engine: EngineRecord | None, is_own: bool
) -> None:
    """Check the target's final norm, its adapter and, where they must be the dump's, its weights.

    They must be in the dump's own folder (`is_own`), since a fine-tune may hardly move the head. In
    a copy that the user names, they must be only if the dump has no known state.
    """
    norms = files.norms()
    if engine and engine.norm and norms and not has_norm(norms, engine.norm):
        cause = "these are other weights, or another revision's. Name the model that made the dump"
        raise TeacherError(target.model, "its final norm is not the dump's", cause)
    if target.adapter and not same_weights(
        weights_revision(target.adapter), target.adapter_revision
    ):
        cause = "the adapter has changed. Restore it, or name the merged model"
        raise TeacherError(target.adapter, "its files are not those that made the dump", cause)
    is_merged = target.adapter_revision and not target.adapter
    is_proven = known_state(engine) and not (is_own and files.is_whole())
    if is_proven or is_merged or target.commit or not target.revision:
        return
    found = weights_revision(target.model)
    # A hub's commit says nothing about a hash of a folder's files.
    is_comparable = found and found.startswith("files:") == target.revision.startswith("files:")
    if is_comparable and not same_weights(found, target.revision):
        cause = "they are another revision's. Name the model that made the dump"
        raise TeacherError(target.model, "its weights are not those that made the dump", cause)


def prove_head(teacher: Teacher, target: TargetModel, engine: EngineRecord | None) -> None:
    """Prove the first link, if the dump has a known state."""
    known = known_state(engine)
    if not (engine and known):
        return
    if teacher.head.shape[1] != len(known.post) or len(teacher.head) <= known.token_ids.max():
        raise TeacherError(target.model, "its head has another shape", "it is another model")
    token_ids, post = torch.from_numpy(known.token_ids).long(), torch.from_numpy(known.post)[None]
    wanted, found = torch.from_numpy(known.logprobs)[None], teacher.logits(post, token_ids)
    step = QUANTIZED_STEP if teacher.was_quantized else torch.finfo(ELEMENTS[known.dtype].dtype).eps
    tolerance = _tolerance(teacher, post, token_ids, step)
    if not _agree(found, wanted, tolerance):
        cause = _other_curve(found, wanted, tolerance)
        if not cause and target.adapter_revision:
            cause = "the head lacks the dump's LoRA adapter, or is another revision's"
        cause = cause or "the head is another revision's. Name the model that made the dump"
        raise TeacherError(target.model, _distance(found, wanted), cause)
    if engine.norm:
        found = teacher.logits(engine.norm.apply(torch.from_numpy(known.pre)[None]), token_ids)
        if not _agree(found, wanted, tolerance):
            cause = f"the final norm in its {engine.file_name} is not the model's"
            raise TeacherError("The dump", _distance(found, wanted), cause)


@torch.no_grad()
def prove_trainer(
    name: str, theirs: TrainerTeacher, teacher: Teacher, item: Item, post: torch.Tensor
) -> None:
    """Prove the second link, on what `proof_item` returns."""
    columns = torch.linspace(0, len(theirs.head) - 1, COMPARED_TOKENS).long().unique()
    token_ids = columns if theirs.token_ids is None else theirs.token_ids.cpu()[columns]
    wanted = teacher.logits(post, token_ids)
    found = theirs.logits(item).float().cpu()[:, columns]
    step = torch.finfo(theirs.head.dtype).eps
    tolerance = _tolerance(teacher, post, token_ids, step)
    if _agree(found, wanted, tolerance):
        return
    head = theirs.head[columns.to(theirs.head.device)].float().cpu()
    cause = _other_curve(found, wanted, tolerance)
    if any(_agree(found.roll(by, 0)[1:-1], wanted[1:-1], tolerance[1:-1]) for by in (1, -1)):
        cause = "the rows are shifted by one token"
    elif not torch.allclose(head, teacher.head[token_ids].float(), rtol=step, atol=1e-6):
        cause = _OTHER_WEIGHTS
    cause = cause or "it applies another final norm, or gets the state on the wrong side of it"
    raise TeacherError(name, _distance(found, wanted), cause)


def proof_item(
    engine: EngineRecord | None, last_state: str, num_layers: int, width: int
) -> tuple[Item, torch.Tensor]:
    """Make an item of three tokens: the known state if there is one, between random ones.

    Also return its last states after the norm, which the target's head would read.
    """
    pre = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    post, known = pre.clone(), known_state(engine)
    if known:
        pre[1], post[1] = torch.from_numpy(known.pre), torch.from_numpy(known.post)
    if engine and engine.norm:
        post = engine.norm.apply(pre)
    last = {"pre_norm_states": pre} if last_state == PRE else {"hidden_states": post.clone()}
    item = last | {
        "input_ids": torch.zeros(3, dtype=torch.long),
        "loss_mask": torch.ones(3, dtype=torch.long),
        "position_ids": torch.arange(3),
        "aux_hidden_states": torch.zeros(3, num_layers, width),
    }
    return item, post


def _tolerance(
    teacher: Teacher, states: torch.Tensor, token_ids: torch.Tensor, step: float
) -> torch.Tensor:
    """Give each logit two rounding steps of itself, and two of the terms that it sums."""
    head = teacher.head[token_ids].float()
    sizes = (states @ head.T).abs() + (states.square() @ head.square().T).sqrt()
    return LEAST_TOLERANCE + 2 * step * teacher.scale * sizes


def _errors(found: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Compare logits, to each row of which any constant may be added."""
    differences = found - wanted
    return (differences - differences.median(1, keepdim=True).values).abs()


def _agree(found: torch.Tensor, wanted: torch.Tensor, tolerance: torch.Tensor) -> bool:
    return bool((_errors(found, wanted) <= tolerance).all())


def _distance(found: torch.Tensor, wanted: torch.Tensor) -> str:
    error = float(_errors(found, wanted).max())
    return f"its log-probabilities are up to {error:.3g} away from the target's own"


def _other_curve(found: torch.Tensor, wanted: torch.Tensor, tolerance: torch.Tensor) -> str | None:
    """Name the cause if the logits are in the right order, and only their sizes are wrong."""
    factor = float(found.std(1).mean() / wanted.std(1).mean())
    if _agree(found / factor, wanted, tolerance * max(1, 1 / factor)):
        return f"the logits have a scale of {factor:.3g} times the target's"
    ordered = wanted.gather(1, found.argsort(1))
    if (ordered.cummax(1).values - ordered).max() <= tolerance.max():
        return "the logits lack the target's soft cap, or have another"
    return None
