"""The settings of `send`, under the names that ModelOpt's script gives them."""

from pathlib import Path

from pydantic import PositiveInt, SecretStr

from hsdump.common.options import Name, Names, OutputPath
from hsdump.engines.capture_options import ChannelOptions
from hsdump.engines.options import ProofOptions
from hsdump.engines.vllm.options import Url
from hsdump.jobs.options import DriverOptions
from hsdump.prepare.chat.options import TemplateOptions, TurnOptions
from hsdump.store.dump.options import ShareOptions


class SendConfig(
    DriverOptions, ProofOptions, ChannelOptions, ShareOptions, TurnOptions, TemplateOptions
):
    first_flags = ("model", "base_url")

    input_file: Path
    """A JSONL file; with several shards, a folder of train-%05d-%05d.jsonl."""
    output_dir: OutputPath
    """Gets train-%05d-%05d/<id>.pt."""
    model: Name | None = None
    """The served name. Default: the server's model."""
    model_card: Name | None = None
    """Where the tokenizer is. Default: the served model."""
    base_url: Url = "http://localhost:8000/v1"
    """A server started with `hsdump serve`."""
    openai_api_key: SecretStr | None = None
    """The server's key. Default: $VLLM_API_KEY."""
    max_seq_len: PositiveInt = 8192
    """Longer conversations are skipped."""
    debug_max_num_conversations: PositiveInt | None = None
    """Take only the first N rows of each input file."""
    dismiss: Names = []
    """Send the rows that this field or reason leaves out. Repeatable; * stands for any text."""
    trust_remote_code: bool = False
    """Let the tokenizer's repository run its own Python code."""
