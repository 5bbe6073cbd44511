"""Tokenizing text, with a mapping from characters back to tokens."""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

# A generous bound: ordinary text has about four characters per token.
_CHARS_PER_TOKEN = 16
# A cut in the text can change the tokens just before it.
_CUT_MARGIN = 256
_SEAM_CHARS = 48  # on either side of a place, enough to show how it is tokenized


@dataclass(frozen=True)
class Tokenized:
    """A text's token ids."""

    ids: list[int]
    covering: Callable[[int, int], tuple[int, int]]  # from a span of characters to its tokens
    is_whole: bool = True  # False if only the start of the text was tokenized


class Decoded(str):
    """Text that was decoded from ids and remembers them, with each token's span of characters.

    Appended text has no ids yet. `TextTokenizer.whole` tokenizes only that part.
    """

    ids: list[int]
    starts: list[int]
    ends: list[int]

    def __new__(cls, text: str, ids: list[int], starts: list[int], ends: list[int]) -> Self:
        self = super().__new__(cls, text)
        self.ids, self.starts, self.ends = ids, starts, ends
        return self

    def __add__(self, more: str) -> "Decoded":
        return Decoded(str(self) + more, self.ids, self.starts, self.ends)

    def covering(self, start: int, end: int) -> tuple[int, int]:
        return bisect_right(self.ends, start), bisect_left(self.starts, end)


class TextTokenizer:
    """Tokenizes without special tokens, padding or truncation, whatever the model's files say."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = False
            self._backend.post_processor = None  # it trims offsets, for Llama 3 down to nothing
        self._bos = tokenizer.bos_token_id
        self._adds_bos = tokenizer.encode("a")[:1] == [self._bos]

    def __call__(self, texts: list[str], enough: int) -> list[Tokenized]:
        """Tokenize texts. One of far more than `enough` tokens is tokenized only that far."""
        if any(isinstance(text, Decoded) for text in texts):
            return list(map(self.whole, texts))
        cut = (enough + _CUT_MARGIN) * _CHARS_PER_TOKEN
        results = self._tokenize([text[:cut] for text in texts])
        for index, (text, result) in enumerate(zip(texts, results, strict=True)):
            if len(text) > cut:
                results[index] = self._far_enough(text, result, cut, enough + _CUT_MARGIN)
        return results

    def _far_enough(self, text: str, start: Tokenized, cut: int, count: int) -> Tokenized:
        """Tokenize ever more of a text, until it ends or has given over `count` tokens."""
        while len(start.ids) <= count and cut < len(text):
            cut *= 4
            start = self.whole(text[:cut])
        return Tokenized(start.ids, start.covering, is_whole=cut >= len(text))

    def whole(self, text: str, seam: int | None = None) -> Tokenized:
        """Tokenize all of a text. No token reaches across a `seam`, and no span may."""
        if seam:
            return self._in_two(text, seam)
        if isinstance(text, Decoded):
            added = text[text.ends[-1] :]
            return Tokenized(text.ids + (self.whole(added).ids if added else []), text.covering)
        return self._tokenize([text])[0]

    def precedes(self, prompt: str, text: str, start: int) -> bool:
        """Whether the tokens of `text` before its character `start` are just those of `prompt`."""
        if not isinstance(text, Decoded):
            skipped = max(min(len(prompt), start) - _SEAM_CHARS, 0)
            prompt, text = prompt[skipped:], text[skipped : start + _SEAM_CHARS]
            start -= skipped
        tokens = self.whole(text)
        return tokens.ids[: tokens.covering(start, start + 1)[0]] == self.whole(prompt).ids

    def _in_two(self, text: str, seam: int) -> Tokenized:
        head, tail = self.whole(text[:seam]), self.whole(self._lead + text[seam:])
        num_lead = len(self.whole(self._lead).ids)

        def covering(start: int, end: int) -> tuple[int, int]:
            if end <= seam:
                return head.covering(start, end)
            moved = len(self._lead) - seam
            first, stop = tail.covering(start + moved, end + moved)
            return first + len(head.ids) - num_lead, stop + len(head.ids) - num_lead

        return Tokenized(head.ids + tail.ids[num_lead:], covering)

    @cached_property
    def _lead(self) -> str:
        """A text to put before a continuation, if the tokenizer would begin that with a blank."""
        joined = self._tokenizer.decode(self.whole("a").ids + self.whole("b").ids)
        return "" if joined == "ab" else "\n"

    def with_one_bos(self, ids: list[int]) -> list[int]:
        """Remove a repeated BOS, or add a missing one if the tokenizer itself would add it."""
        count = 0
        while count < len(ids) and ids[count] == self._bos:
            count += 1
        if self._adds_bos and self._bos not in ids[:3]:  # a template may start with blanks
            return [self._bos, *ids]
        return ids[count - 1 :] if count > 1 else ids

    def _tokenize(self, texts: list[str]) -> list[Tokenized]:
        if self._backend is None:
            return [
                Tokenized(ids, partial(self._cover_by_prefixes, text, ids))
                for text, ids in zip(texts, map(self._plain_ids, texts), strict=True)
            ]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [Tokenized(each.ids, partial(_cover_by_offsets, each)) for each in encodings]

    def _plain_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _cover_by_prefixes(
        self, text: str, ids: list[int], start: int, end: int
    ) -> tuple[int, int]:
        """Find a span's tokens by tokenizing the text up to each end, for want of offsets."""
        before, through = self._plain_ids(text[:start]), self._plain_ids(text[:end])
        first, last = shared_length(before, ids), shared_length(through, ids)
        return first, last + (last < len(through))  # a token may straddle the span's end


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def _cover_by_offsets(encoding: Any, start: int, end: int) -> tuple[int, int]:
    tokens = range(len(encoding))
    offsets = encoding.token_to_chars
    first = bisect_right(tokens, start, key=lambda token: offsets(token)[1])
    return first, bisect_left(tokens, end, lo=first, key=lambda token: offsets(token)[0])
