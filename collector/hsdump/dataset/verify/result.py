"""What a verification found."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class VerifyResult:
    faults: list[str] = field(default_factory=list)
    num_conversations: int = 0  # those whose files were checked
    num_bytes: int = 0
    repairable: bool = False  # whether some fault is one that --repair deals with
    set_aside: list[Path] = field(default_factory=list)  # where --repair put each file
    num_compared: int = 0  # conversations that --reference recomputed
    # By slot: a layer's id such as "15", or "pre" or "post" for the last state around the norm.
    cosines: dict[str, float] = field(default_factory=dict)  # the mean over the sample's tokens
    worst_cosines: dict[str, float] = field(default_factory=dict)  # the lowest conversation's
    # The model's own, in 16 bits against float32. Measured only if rounding could explain a fault.
    rounding_cosines: dict[str, float] = field(default_factory=dict)
    # --teacher: how well the last state predicts the next token, in nats and as a share.
    teacher_tokens: int = 0
    teacher_loss: float | None = None
    teacher_accuracy: float | None = None

    @property
    def ok(self) -> bool:
        return not self.faults

    def add(self, other: "VerifyResult") -> None:
        """Merge in the result of another dump of the view. Each cosine is the lower one."""
        self.faults += other.faults
        self.num_conversations += other.num_conversations
        self.num_bytes += other.num_bytes
        self.repairable |= other.repairable
        self.set_aside += other.set_aside
        self.num_compared += other.num_compared
        for name in ("cosines", "worst_cosines", "rounding_cosines"):
            ours = getattr(self, name)
            ours |= {s: min(c, ours.get(s, c)) for s, c in getattr(other, name).items()}
        if other.teacher_tokens:
            self.teacher_tokens += other.teacher_tokens
            share = other.teacher_tokens / self.teacher_tokens
            for name in ("teacher_loss", "teacher_accuracy"):
                mean = (getattr(self, name) or 0) * (1 - share) + getattr(other, name) * share
                setattr(self, name, mean)
