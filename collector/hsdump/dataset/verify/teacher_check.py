"""`--teacher`: the stored last state, through the LM head alone, must predict the stored text.

Nothing is recomputed, so there is no exact answer to compare with. The check fails if undoing a
known mistake, such as a shift by one token, lowers the loss, or if the loss is too high for any
language model.
"""

import math
from dataclasses import dataclass

import torch

from hsdump.common.errors import DamagedError, UsageError
from hsdump.common.layers import resolve_layers
from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import ModelOptions
from hsdump.dataset.teacher.target import TargetFiles, Teacher, has_norm
from hsdump.dataset.verify.options import VerifyOptions
from hsdump.dataset.verify.reference_check import Source, sample_positions
from hsdump.dataset.verify.result import VerifyResult
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.stored import Stored, held_positions

MAX_TOKENS, MIN_TOKENS = 512, 32
MARGIN = 0.02  # in nats: undoing a mistake must gain this, plus three standard errors
WORST_LOSS = 0.5  # as a share of the loss of a uniform guess
NORMED_SPREAD = 0.02  # how far from 1 a normed state's root mean square may be
MAX_OVERCONFIDENCE, MIN_SCALE = 3.0, 0.35  # in nats; three small models had 0.2 to 1.7
SAME_STATE = 0.999  # a cosine
_FIT_EVERY, _FIT_STEPS = 4, 8


@dataclass
class _TeacherInput:
    last: torch.Tensor  # [N, H], as it is stored
    aux: torch.Tensor  # [N, A, H]
    tokens: torch.Tensor  # [N, 3]: this row's, the next and the one after
    is_normed: bool  # by the format's definition
    norm: FinalNorm | None
    may_be_last: list[int]  # the slots that were asked to hold the last layer


def check_teacher(source: Source, options: VerifyOptions, result: VerifyResult) -> None:
    model = options.part(ModelOptions)
    depth = read_model_facts(model).num_layers
    target = TargetFiles(model.model, model.revision, options.lora_path)
    teacher, norms = target.teacher(), target.norms()
    if not norms:
        raise UsageError(f"{model.model} has no final norm by a usual name: use --reference")
    sample = _take_sample(source, depth, options, result)
    if not sample:
        result.faults.append(f"{source.root} has too few tokens for --teacher: raise --sample")
    elif sample.last.shape[1] != teacher.head.shape[1] or sample.tokens.max() >= len(teacher.head):
        result.faults.append(f"the states and tokens do not fit the head of {options.model}")
    elif fault := _judge(teacher, norms, sample, result):
        result.faults.append(fault)


def _take_sample(
    source: Source, depth: int, options: VerifyOptions, result: VerifyResult
) -> _TeacherInput | None:
    positions = sample_positions(source, options.sample) if len(source) else []
    parts = []
    for position in positions:
        try:
            stored = source.read(position)
        except DamagedError as error:
            result.faults.append(str(error))
            continue
        last = stored.pre if stored.post is None else stored.post
        if last is None:
            raise UsageError(f"{source.root} has no final state, so --teacher has nothing to check")
        chosen = _tokens(stored, -(-MAX_TOKENS // len(positions)))
        tokens = stored.input_ids.long()[chosen[:, None] + torch.arange(3)]
        rows = held_positions(stored).searchsorted(chosen.numpy())  # any window keeps these
        parts.append((last[rows].float(), stored.aux[rows].float(), tokens))
        is_normed, norm = stored.post is not None, stored.norm
    if sum(len(part[0]) for part in parts) < MIN_TOKENS:
        return None
    last, aux, tokens = map(torch.cat, zip(*parts, strict=True))
    layers = resolve_layers(options.layers, depth) if options.layers else source.layers or ()
    may_be_last = [slot for slot, layer in enumerate(layers) if layer == depth]
    return _TeacherInput(last, aux, tokens, is_normed, norm, may_be_last)


def _tokens(stored: Stored, count: int) -> torch.Tensor:
    """Choose evenly spaced tokens before a trained one, since a model predicts those best."""
    rows = torch.arange(1, max(len(stored.input_ids) - 2, 1))
    if stored.loss_mask is not None:
        rows = rows[stored.loss_mask[rows + 1] != 0]
    return rows[torch.linspace(0, len(rows) - 1, min(count, len(rows))).long()]


def _judge(
    teacher: Teacher, norms: list[FinalNorm], sample: _TeacherInput, result: VerifyResult
) -> str | None:
    """Put the teacher's loss and accuracy into `result`, and describe a fault if there is one."""

    def losses(states: torch.Tensor) -> torch.Tensor:
        return _losses(teacher.logits(states), sample.tokens[:, 1])

    last = sample.last
    if sample.norm and not has_norm(norms, sample.norm):
        return "the dump's final norm is not this model's: is --model right?"
    fitting = next((norm for norm in norms if _is_output(norm, last)), None)
    if fitting and not sample.is_normed:
        return "the last state is normed already, so a trainer would apply the final norm twice"
    norm = sample.norm or fitting or min(norms, key=lambda n: float(losses(n.apply(last)).mean()))
    post = last if sample.is_normed else norm.apply(last)
    logits = teacher.logits(post)
    own = _losses(logits, sample.tokens[:, 1])
    result.teacher_loss, result.teacher_tokens = float(own.mean()), len(own)
    result.teacher_accuracy = float((logits.argmax(1) == sample.tokens[:, 1]).float().mean())
    if sample.is_normed and not fitting:
        return "the last state lacks the final norm, or has a scale: no norm of this model gives it"

    shifted = "the rows are shifted: row t holds the state of token"
    mistakes = {  # each with the losses after undoing it
        f"{shifted} t - 1": _losses(logits, sample.tokens[:, 0]),
        f"{shifted} t + 1": _losses(logits, sample.tokens[:, 2]),
        "the final norm is applied twice": losses(norm.apply(_undo(norm, _undo(norm, post)))),
    }
    for slot, states in enumerate(sample.aux.unbind(1)):
        mistake = f"the last state is an earlier layer's than slot {slot}"
        mistakes[mistake] = losses(norm.apply(states))
    cause, best = min(mistakes.items(), key=lambda item: float(item[1].mean()))
    gain, ceiling = own - best, WORST_LOSS * math.log(len(teacher.head))
    if best.mean() < ceiling and gain.mean() > MARGIN + 3 * gain.std() / len(gain) ** 0.5:
        return f"{cause} (a loss of {own.mean():.2f} as stored, and of {best.mean():.2f} if so)"
    for slot, states in enumerate(sample.aux.unbind(1)):
        is_same = torch.cosine_similarity(norm.apply(states), post).median() > SAME_STATE
        if is_same and slot not in sample.may_be_last:
            return f"the last state is another layer's: the same as slot {slot}"
    excess = _overconfidence(logits, sample.tokens[:, 1])
    if excess > MAX_OVERCONFIDENCE and own.mean() <= ceiling:
        return (
            f"the head loses {excess:.1f} nats more on the last state than it expects to: it is "
            "another layer's, or the text is very unlike the model's own"
        )
    if own.mean() > ceiling:
        return (
            f"the last state hardly predicts the text (a loss of {own.mean():.2f}, where "
            f"{ceiling:.2f} is the most): it is another layer's or another model's, or the text is "
            "not language that the model knows"
        )
    return None


def _losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Give each token's loss at the best temperature, so that the logits' scale does not matter."""
    scaled = logits * _best_scale(logits, targets)
    return torch.nn.functional.cross_entropy(scaled, targets, reduction="none")


def _best_scale(logits: torch.Tensor, targets: torch.Tensor) -> float:
    """Find the factor on the logits with the least loss, by Newton's method on some rows."""
    logits, targets = logits[::_FIT_EVERY], targets[::_FIT_EVERY]
    wanted, scale = logits.gather(1, targets[:, None]).mean(), 1.0
    for _ in range(_FIT_STEPS):
        weighted = (logits * scale).softmax(1).mul_(logits)
        means = weighted.sum(1)
        variance = (weighted.mul_(logits).sum(1) - means.square()).mean()
        step = float((means.mean() - wanted) / variance.clamp_min(1e-9))
        scale -= min(max(step, -scale), scale / 2)
    return scale


def _overconfidence(logits: torch.Tensor, targets: torch.Tensor) -> float:
    """Give the loss minus the entropy. It is large for an earlier layer's states."""
    if _best_scale(logits, targets) < MIN_SCALE:
        return 0  # the model may scale its logits in a way that its config does not tell us
    logprobs = logits.log_softmax(1)
    expected = -(logprobs.exp() * logprobs).sum(1).mean()
    return float(torch.nn.functional.nll_loss(logprobs, targets) - expected)


def _undo(norm: FinalNorm, post: torch.Tensor) -> torch.Tensor:
    """Remove the norm's weight and bias, which leaves the direction of its input."""
    weight = torch.from_numpy(norm.weight)
    shifted = post if norm.bias is None else post - torch.from_numpy(norm.bias)
    return torch.where(weight.abs() > 1e-6, shifted / weight, 0)


def _is_output(norm: FinalNorm, states: torch.Tensor) -> bool:
    sizes = _undo(norm, states).square().mean(1).sqrt()
    return bool(((sizes - 1).abs() < NORMED_SPREAD).float().mean() > 0.9)
