"""The flat settings that users give to `run`, `plan` and `submit`. `api.py` splits them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import model_validator

from hsdump.common.options import ModelOptions, PathLike
from hsdump.engines.capture_options import CaptureOptions, ChannelOptions
from hsdump.engines.options import EngineOptions, ProofOptions, require_one_engine
from hsdump.engines.vllm.options import ServerOptions
from hsdump.jobs.generate.options import RegenerateOptions, RewriteOptions
from hsdump.jobs.launchers.options import LauncherOptions, SlurmOptions
from hsdump.jobs.options import DriverOptions, MetricsOptions
from hsdump.jobs.vllm_template import with_vllm_template
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.plan.options import MixOptions
from hsdump.prepare.rows.options import ImageOptions, InputOptions, RowOptions
from hsdump.store.dump.names import REGENERATED
from hsdump.store.dump.options import OutputOptions, ShareOptions, StorageOptions


def _was_begun_by_0_1(folder: Any) -> bool:
    """Whether the folder's dump keeps that release's defaults, and so ignores vLLM's template."""
    from hsdump.jobs.generate.migration import was_begun_by_0_1
    from hsdump.prepare.plan.migration import keeps_old_defaults
    from hsdump.store.dump.plan import Plan

    if not isinstance(folder, str | os.PathLike):
        return False
    return keeps_old_defaults(Plan(Path(folder))) or was_begun_by_0_1(Path(folder, REGENERATED))


def _with_dump_settings(given: dict[str, Any]) -> dict[str, Any]:
    """If the model or the input is missing, fill in the settings from the dump in `output_dir`."""
    folder = given.get("output_dir")
    if given.keys() >= {"model", "input_file"} or not isinstance(folder, str | os.PathLike):
        return given
    # These are slow to import, and --help does not need them.
    from hsdump.store.dump.command import own_settings
    from hsdump.store.dump.ownership import refuse_view
    from hsdump.store.dump.settings import DumpSettings
    from hsdump.store.replies.folder import folder_of
    from hsdump.store.replies.records import ReplyRecord

    refuse_view(Path(folder))
    replies = ReplyRecord.load(folder_of(Path(folder, REGENERATED)))
    if replies and replies.flags and given.get("regenerate", True):
        known = {*RewriteOptions.model_fields, "ids_per_source"}  # a copied dump may hold any
        given = (
            {n: v for n, v in replies.flags.items() if n in known} | {"regenerate": True} | given
        )
    return own_settings(Path(folder), given) if DumpSettings.exist_in(Path(folder)) else given


class RunConfig(
    MetricsOptions,
    RegenerateOptions,
    LauncherOptions,
    ShareOptions,
    DriverOptions,
    ChannelOptions,
    CaptureOptions,
    ServerOptions,
    ProofOptions,
    EngineOptions,
    StorageOptions,
    OutputOptions,
    TokenOptions,
    MixOptions,
    ImageOptions,
    RowOptions,
    InputOptions,
    ModelOptions,
):
    """The flags of `hsdump run`, with underscores."""

    first_flags: ClassVar[tuple[str, ...]] = ("regenerate", "layers", "dtype", "window", "limit")

    if TYPE_CHECKING:  # a path may be given as text, so the fields' types are too narrow here

        def __init__(
            self,
            *,
            output_dir: PathLike,
            model: PathLike = ...,
            input_file: PathLike | Sequence[PathLike] = ...,
            **settings: Any,
        ) -> None: ...

    else:

        def __init__(self, /, **values):
            if values.get("vllm_args") and not _was_begun_by_0_1(values.get("output_dir")):
                values = with_vllm_template(values)
            super().__init__(**_with_dump_settings(values))

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if not self.regenerate:  # else vLLM may write the replies that Transformers dumps
            require_one_engine(self, self)
        elif self.text_column:
            raise ValueError("plain text has no turn to regenerate: drop --text-column")
        if self.seed is not None and not (self.regenerate or self.draws):
            raise ValueError(
                "--seed has no effect without --regenerate, --sample or --token-budget"
            )
        if self.launcher == "ray" and self.base_url:
            raise ValueError("Ray's actors start their own engines: drop --base-url or --launcher")
        return self


class SubmitConfig(SlurmOptions, RunConfig):
    """The flags of `hsdump submit`, with underscores."""

    first_flags = (*RunConfig.first_flags, "tasks", "partition", "time")

    if TYPE_CHECKING:  # a path may be given as text, so the fields' types are too narrow here

        def __init__(
            self,
            *,
            output_dir: PathLike,
            model: PathLike = ...,
            input_file: PathLike | Sequence[PathLike] = ...,
            **settings: Any,
        ) -> None: ...

    @property
    def run_config(self) -> RunConfig:
        """This config without Slurm's settings, so that one file serves `run` and `plan` too."""
        return self.part(RunConfig)
