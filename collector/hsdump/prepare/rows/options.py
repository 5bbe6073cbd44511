"""Options that say which inputs to read, and what their columns hold."""

from collections.abc import Container
from typing import Any, Self

from pydantic import DirectoryPath, PositiveInt, model_validator

from hsdump.common.options import Names, Options


class InputOptions(Options):
    help_group = "Input"

    input_file: Names
    """A file, folder, glob, Hugging Face dataset, dump or view. Repeatable."""
    dataset_config: str | None = None
    """The config (subset) of a Hugging Face dataset."""
    dataset_split: str | None = None
    """The split of a Hugging Face dataset. Default: train, or the only one."""
    dataset_revision: str | None = None
    """Branch, tag or commit of a Hugging Face dataset."""
    id_column: str | None = None
    """The column of ids. Default: conversation_id, uuid or id."""
    messages_column: str | None = None
    """The column that lists the turns. Default: messages, conversations or conversation."""
    prompt_column: str | None = None
    """The column of user texts. Default: prompt, instruction, input or turns."""
    response_column: str | None = None
    """The column of answers. Default: response, completion or output."""
    system_column: str | None = None
    """The column of system prompts. Default: system or system_prompt."""
    tools_column: str | None = None
    """The column of tool lists. Default: tools, functions or tool_defs."""
    input_ids_column: str | None = None
    """The column of token ids. Default: input_ids."""
    loss_mask_column: str | None = None
    """The column of masks for the token ids. Default: loss_mask, or else labels."""
    text_column: str | None = None
    """The column of plain text, which gets no template and is all trained. Default: text."""

    @property
    def names_turns(self) -> bool:
        """Whether a flag names a column of turns, prompts or responses."""
        return bool(self.messages_column or self.prompt_column or self.response_column)

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.text_column and (self.names_turns or self.input_ids_column):
            raise ValueError("--text-column is the whole row: drop the flags of turns and tokens")
        return self

    def column_flags(self) -> dict[str, str | None]:
        return {name: getattr(self, name) for name in _COLUMN_FLAGS}

    @property
    def named_columns(self) -> dict[str, str]:
        return {flag: name for flag, name in self.column_flags().items() if name is not None}

    def only(self, flags: Container[str]) -> Self:
        """Return these options without the other column flags."""
        others = dict.fromkeys(name for name in self.named_columns if name not in flags)
        return self.model_copy(update=others) if others else self


_COLUMN_FLAGS = [name for name in InputOptions.model_fields if name.endswith("_column")]


class ImageOptions(Options):
    help_group = "Images"

    image_root: DirectoryPath | None = None
    """A folder in which images' paths may lie, besides their input file's. It is tried first."""
    fetch_images: bool = False
    """Download the images that rows give as http or https URLs."""

    def choice(self) -> dict[str, Any]:
        """Return the options that decide which images are found, as a plan records them."""
        root = self.image_root and ascii(str(self.image_root.resolve()))
        values = {"image_root": root, "fetch_images": self.fetch_images}
        return {name: value for name, value in values.items() if value}


class RowOptions(Options):
    help_group = "Input"

    limit: PositiveInt | None = None
    """Take only the first N input rows, as a trial."""
    strict: bool = False
    """Exit with 1 when a row is invalid or holds something that is not used."""
    keep_removed: bool = False
    """Keep the planned form of rows that have since been removed from their input, or edited."""
    dismiss: Names = []
    """Accept a field, a note or a reason to leave rows out. Repeatable; * stands for any text."""
