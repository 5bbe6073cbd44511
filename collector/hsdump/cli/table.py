"""The subcommands, in the order of a job, with the words of their help."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Command:
    """A subcommand. It names its code as text, so that only the one that is called is imported.

    With a `config`, its flags are that class's fields, and it runs the function of its own name in
    commands.py. Without one, a module of its name has `configure(parser)` and `execute(args)`.
    """

    summary: str
    example: str  # after "hsdump"; each further line continues the first
    config: str | None = None  # "module:Class", under hsdump
    config_in_file: str | None = None  # a wider class, if --config may hold its settings too
    positional: str = ""
    aliases: Mapping[str, str] = field(default_factory=dict)
    switches: Mapping[str, str] = field(default_factory=dict)  # with their help; not in the config
    unlisted: tuple[str, ...] = ()  # fields or help groups of the config that it has no use for
    takes_other_flags: bool = False  # for vLLM; otherwise an unknown flag is an error
    remark: str = ""  # ends the help, in place of the sentence about --


_RUN, _SUBMIT = "jobs.config:RunConfig", "jobs.config:SubmitConfig"
_FILES = {"input_file": "-i", "output_file": "-o"}
_JOB = "--model Qwen/Qwen3-8B --input-file chats.jsonl"
_FOR_RUNNING_SERVERS = "base_url", "api_key", "channel_dir", "meta_channel_id"

_PREPARE = {
    "plan": Command(
        "Tokenize the input, and show its masks and size. Needs no GPU.",
        f"plan {_JOB} --output-dir dump",
        _RUN,
        _SUBMIT,
        switches={"--json": "Print the report as one object."},
        unlisted=(
            "Engines",
            "Stopping and restarts",
            "Several machines",
            "Metrics",
            "ignore_free_space",
        ),
        remark="A whole `hsdump run` line works here too, with vLLM's flags after --.",
    ),
    "show": Command("Show a conversation, with its trained tokens marked.", "show dump chat-17"),
    "generate": Command(
        "Let the target write the replies, into a file.",
        f"generate {_JOB}\n--output-file own.jsonl --max-tokens 2048",
        "jobs.generate.config:GenerateConfig",
        aliases=_FILES,
        unlisted=("text_column", "keep_removed"),
    ),
}
_DUMP = {
    "run": Command(
        "Dump hidden states. The same command resumes.",
        f"run {_JOB} --output-dir dump\n--regenerate --dtype int4 -- --tensor-parallel-size 2",
        _RUN,
        _SUBMIT,
    ),
    "submit": Command(
        "Dump on a Slurm cluster, as a job array.",
        f"submit {_JOB}\n--output-dir /shared/dump --tasks 16 --partition gpu --time 4:00:00",
        _SUBMIT,
        switches={"--dry-run": "Plan and print the script, but submit nothing."},
        unlisted=(*_FOR_RUNNING_SERVERS, "launcher", "ray_address", "Metrics"),
    ),
    "status": Command("Show the progress, and why rows are left out.", "status dump --watch"),
    "info": Command("Show a dump's model, layers and proofs.", "info dump"),
    "verify": Command(
        "Check a dump's files, and its states against Transformers.", "verify dump --reference"
    ),
}
_TRAIN = {
    "select": Command(
        "Make a subset, a merge or a holdout of dumps, with no copy.",
        "select chat-dump code-dump --holdout 0.02 --output-dir mix",
        "dataset.select.options:SelectConfig",
        positional="dumps",
    ),
    "train": Command(
        "Train a drafter on a dump, and write it as vLLM serves it.",
        "train speculators dump -- --save-path drafter --epochs 3",
        "training.options:TrainConfig",
        positional="trainer dump",
    ),
    "score": Command(
        "Measure a drafter in vLLM, and prove that it serves as trained.",
        "score drafter --speed",
        "jobs.score.options:ScoreConfig",
        positional="drafter dump",
        aliases={"input_file": "-i"},
        switches={"--json": "Print the score as one object."},
        unlisted=("text_column",),
    ),
}
_OTHER_WAYS = {
    "feed": Command(
        "Send states to trainers over HTTP, without storing them.",
        "feed --model Qwen/Qwen3-8B --port 8000",
        "jobs.feed.options:FeedConfig",
        positional="dump",
    ),
    "export": Command(
        "Rewrite a dump as a trainer's own files, or as smaller shards.",
        "export dump --format speculators --output-dir files",
        "training.export.options:ExportConfig",
        positional="dump",
    ),
    "vocab": Command(
        "Write a draft vocabulary for a trainer's own files.",
        "vocab files --size 32000",
        "training.export.options:VocabConfig",
        positional="dump",
    ),
    "serve": Command(
        "Start a vLLM server that `run --base-url` can dump from.",
        "serve Qwen/Qwen3-8B --port 8000",
        "engines.vllm.serving:ServeConfig",
        positional="model",
        takes_other_flags=True,
        remark="Give the model first. Flags not listed here, and all after --, go to vLLM.",
    ),
    "send": Command(
        "Dump as ModelOpt's send_conversation_vllm.py does.",
        "send --input-file chats.jsonl --output-dir states",
        "jobs.send.options:SendConfig",
        aliases={"model_card": "--model_card"},
    ),
}
_INFERENCE = {
    "batch": Command(
        "Answer an OpenAI or Dynamo batch file.",
        "batch -i requests.jsonl -o replies.jsonl --model Qwen/Qwen3-8B",
        "jobs.generate.config:BatchConfig",
        aliases=_FILES | {"host": "--url"},
        takes_other_flags=True,
        remark="Any other flag goes to the vLLM server that --model starts.",
    ),
    "readout": Command(
        "Read the log-probabilities of multiple-choice options.",
        "readout -i items.jsonl -o scores.jsonl --model Qwen/Qwen3-8B",
        "jobs.generate.config:ReadoutConfig",
        aliases=_FILES,
    ),
}
GROUPS = {
    "1. Prepare the data": _PREPARE,
    "2. Dump the states": _DUMP,
    "3. Train and score a drafter": _TRAIN,
    "Other ways to get states to a trainer": _OTHER_WAYS,
    "Batch inference": _INFERENCE,
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
WHOLE_JOB = (
    f"run {_JOB} --output-dir dump\n--regenerate",
    "verify dump --reference",
    "train speculators dump -- --save-path drafter",
    "score drafter",
)


def as_shell(example: str) -> str:
    """Return an example as the lines that one would type."""
    return "hsdump " + example.replace("\n", " \\\n    ")
