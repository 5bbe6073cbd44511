"""The settings of `generate`, `batch` and `readout`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from hsdump.common.options import LoadOptions, Name, OutputPath, PathLike, local_path
from hsdump.engines.vllm.options import ServerOptions
from hsdump.jobs.generate.options import RewriteOptions, SamplingOptions
from hsdump.jobs.launchers.options import LauncherOptions
from hsdump.jobs.options import DriverOptions
from hsdump.jobs.vllm_template import with_vllm_template
from hsdump.prepare.chat.options import ProcessorOptions, TemplateOptions
from hsdump.prepare.plan.options import MixOptions
from hsdump.prepare.rows.options import ImageOptions, InputOptions, RowOptions
from hsdump.store.dump.options import ShareOptions

# No reply comes before a whole answer is written, and a chain of thought can take half an hour.
REPLY_SECONDS = 3600


def _path_or_http(target: str) -> str:
    return target if target.lower().startswith(("http://", "https://")) else local_path(target)


class JobOptions(DriverOptions, ServerOptions, LoadOptions):
    first_flags = ("model", "base_url", "output_file", "overwrite")

    model: Name | None = None
    """The model to start. With --base-url, only where its tokenizer is found."""
    num_engines: PositiveInt | None = None
    """Servers to start. Default: enough for every GPU."""
    max_inflight: PositiveInt | None = None
    """The most rows in flight per server. Default: as many as its KV cache holds."""
    timeout: PositiveFloat = REPLY_SECONDS
    """Seconds after which a silent server counts as hung, or a failing mount as gone."""
    overwrite: bool = False
    """Discard the output and start again, in place of resuming it."""

    @model_validator(mode="after")
    def _has_a_server(self) -> Self:
        if not self.model and not self.base_url:
            raise ValueError("give --model to start a server, or --base-url to use a running one")
        return self


class PromptOptions(TemplateOptions):
    """The settings of a command that renders its prompts itself, so vLLM's template is its own."""

    @model_validator(mode="before")
    @classmethod
    def _take_vllm_template(cls, values: dict[str, Any]) -> dict[str, Any]:
        output = values.get("output_file")
        if not (values.get("vllm_args") and isinstance(output, str | Path)):
            return values
        from hsdump.jobs.generate.migration import was_begun_by_0_1  # slow to import

        is_old = not values.get("overwrite") and was_begun_by_0_1(Path(output))
        return values if is_old else with_vllm_template(values)


class GenerateConfig(
    LauncherOptions,
    ShareOptions,
    JobOptions,
    RewriteOptions,
    ProcessorOptions,
    PromptOptions,
    MixOptions,
    ImageOptions,
    RowOptions,
    InputOptions,
):
    """The flags of `hsdump generate`, with underscores."""

    output_file: OutputPath
    """The JSONL file to write or resume. `hsdump run` takes it as input."""
    max_seq_len: PositiveInt | None = None
    """The most tokens in a row, prompt included. Default: the server's context."""
    keep_order: bool = False
    """Write rows in input order, not as they finish."""

    if TYPE_CHECKING:  # a path may be given as text, so the fields' types are too narrow here

        def __init__(
            self,
            *,
            input_file: PathLike | Sequence[PathLike],
            output_file: PathLike,
            **settings: Any,
        ) -> None: ...

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.launcher == "ray" and self.base_url:
            raise ValueError("Ray's actors start their own engines: drop --base-url or --launcher")
        if self.text_column:
            raise ValueError("plain text has no turn to regenerate: drop --text-column")
        if self.keep_removed:
            raise ValueError("--keep-removed is for a dump: give it to `hsdump run`")
        if self.overwrite and self.num_shards > 1:
            raise ValueError("each share would --overwrite the others: remove the output first")
        return self


class BatchConfig(JobOptions):
    """The flags of `hsdump batch`, with underscores."""

    input_file: Name
    """A path, or an http(s) URL to GET."""
    output_file: Annotated[Name, AfterValidator(_path_or_http)] | None = None
    """A path, or an http(s) URL to PUT. Default for {"text"} rows: output.jsonl beside them."""
    output_tmp_dir: Path | None = None
    """Where a URL's input or output is staged. Default: ~/.cache/hsdump."""
    request_template: Path | None = None
    """For {"text"} rows: a JSON file with model, temperature and max_completion_tokens."""
    enable_metrics: bool = False
    """Serve Prometheus metrics while the batch runs."""
    host: str = "127.0.0.1"
    """The address of the metrics."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    """The port of the metrics."""

    if TYPE_CHECKING:  # a path may be given as text, so the fields' types are too narrow here

        def __init__(self, *, input_file: PathLike, **settings: Any) -> None: ...


class ReadoutConfig(JobOptions, SamplingOptions, PromptOptions):
    """The flags of `hsdump readout`, with underscores."""

    input_file: Path
    """A file of items with `options`, and `question` or `messages`."""
    output_file: OutputPath
    """The JSONL file to write or resume."""
    thinking: bool = False
    """Sample chains of thought and parse their answers, in place of the plain readout."""
    post_readout: bool = False
    """With --thinking: also read the options out after each sampled chain."""
    latency: bool = False
    """Send one request at a time, and record each item's seconds."""
    strict: bool = False
    """Exit with 1 when any row is invalid."""

    if TYPE_CHECKING:  # a path may be given as text, so the fields' types are too narrow here

        def __init__(
            self, *, input_file: PathLike, output_file: PathLike, **settings: Any
        ) -> None: ...

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        samples = self.n > 1 or self.seed is not None or self.given_sampling()
        if (samples or self.post_readout) and not self.thinking:
            raise ValueError("--post-readout and the sampling flags need --thinking")
        counts = self.n, len(self.base_url), self.max_inflight or 1, self.num_engines or 1
        is_concurrent = max(counts) > 1
        if self.latency and (is_concurrent or self.post_readout):
            raise ValueError(
                "--latency times one request at a time on one server: "
                "drop --n, --post-readout, --num-engines and --max-inflight"
            )
        return self
