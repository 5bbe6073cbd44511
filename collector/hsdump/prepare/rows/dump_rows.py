"""A dump or a view as an input: its planned conversations, as rows of tokens."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import xxhash

from hsdump.common.errors import UsageError
from hsdump.prepare.plan.row_origin import as_column
from hsdump.store.dump.groups import groups_of
from hsdump.store.dump.origins import Origin, without_sample_and_turn
from hsdump.store.dump.plan import ledger_lines, source_names
from hsdump.store.dump.view import members_of, plan_fingerprint, tokenizer_of


class DumpRows:
    """The rows of one dump or view. Only plans are read, so it need hold no states."""

    def __init__(self, root: Path, together_with: Sequence[Path]) -> None:
        """`together_with` has all such inputs, this one too. Their groups are those of a merge."""
        self.root, self._members = root, members_of(root)
        self._plans = [member.dump.plan() for member in self._members]
        self._together_with = together_with

    @property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for member, plan in zip(self._members, self._plans, strict=True):
            digest.update(
                (plan_fingerprint(member.dump, len(plan.parts)) + member.id_prefix).encode()
            )
            digest.update(member.mask_in(plan).tobytes())
        return f"dump:{digest.hexdigest()}"

    def require_tokenizer(self, model: str, vocab_size: int, tokenizer_hash: str | None) -> None:
        """Raise UsageError if the tokens would mean something else to this model."""
        for member, plan in zip(self._members, self._plans, strict=True):
            settings, own_hash = member.dump.settings, tokenizer_of(plan)
            # Where a model has no tokenizer, only its size can tell.
            can_compare = own_hash and tokenizer_hash
            if own_hash != tokenizer_hash if can_compare else settings.vocab_size != vocab_size:
                raise UsageError(
                    f"--input-file {self.root} has the tokens of {settings.model}, and {model} has "
                    "another tokenizer: give the files that it was planned from"
                )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        dumps = {m.dump.root.resolve(): m.dump for r in self._together_with for m in members_of(r)}
        groups = dict(zip(dumps, groups_of([dump.plan() for dump in dumps.values()]), strict=True))
        for member, plan in zip(self._members, self._plans, strict=True):
            own_ids = ledger_lines(plan, ["id"])[0]
            if not all(part.has_origins for part in plan.parts):
                own_ids = without_sample_and_turn(own_ids)
            source_ids = pc.coalesce(plan.stored_origins(["source_id"])[0], own_ids)
            sources, own_groups = source_names(plan), groups[member.dump.root.resolve()]
            for each in plan.read_in_order(member.indexes_in(plan)):
                if each.images:
                    raise UsageError(
                        f"--input-file {self.root} has images, which its tokens do not hold: give "
                        "the files that it was planned from"
                    )
                index = each.index
                group = own_groups[index].astype("<u8").tobytes()
                yield {
                    "id": member.id_prefix + each.id,
                    "input_ids": each.input_ids.tolist(),
                    "loss_mask": each.loss_mask.tolist(),
                } | as_column(Origin(sources[index].as_py(), source_ids[index].as_py(), group))
