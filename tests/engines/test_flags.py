"""hsdump reads vLLM's flags as vLLM's own parser does, and refuses early what cannot work."""

import json
import shlex
from pathlib import Path

import pytest

from hsdump.cli.flags import read_flags
from hsdump.cli.main import parse
from hsdump.common.errors import UsageError
from hsdump.common.options import ModelOptions
from hsdump.engines.vllm.command import require_capturable, require_private
from hsdump.engines.vllm.flags import KNOWN, ONLY_ON, SHORT, flag_value, normalise
from hsdump.engines.vllm.nodes import FirstNodeServer, Node
from hsdump.engines.vllm.options import ServerOptions
from hsdump.engines.vllm.serving import ServeConfig, server_process
from hsdump.engines.vllm.topology import Topology
from hsdump.jobs.config import SubmitConfig
from support.clusters import job_flags
from support.commands import call
from support.models import tiny_model
from support.spoiling import contents

CONFIG = """\
tensor_parallel_size: 4
enable-prefix-caching: false
disable-log-stats: false
enable-expert-parallel: true
served-model-name: [one, two]
compilation-config: {mode: 0}
"""
LINES = {
    "-tp 8": 8,
    "-tp=2 -dp 4 -ep": 8,
    "--tensor_parallel_size=4 --max-model-len -1": 4,
    "--tensor-par 4 --seed 3": 4,
    "-tp 16 -n 2 -r 0": 8,
    "-tp 8 --pipeline_parallel 4 -n 4": 8,
    "--data-parallel-size 16 --data-parallel-size-local 8": 8,
    "--config {config}": 4,
    "-tp 2 --config {config}": 2,
    "--additional-config.a.b 1k --additional-config.c=text -cc.mode 0": 1,
    "-cc.custom_ops+ all,-rms_norm -O3": 1,
}
RECIPES = [
    Path(__file__).parents[2] / "configs" / f"{name}.yaml"
    for name in ("deepseek-v3.2", "kimi-k2", "glm-5", "gpt-oss-120b", "qwen3-235b-moe")
]


@pytest.fixture
def words(tmp_path):
    (tmp_path / "vllm.yaml").write_text(CONFIG)
    return lambda line: shlex.split(line.replace("{config}", str(tmp_path / "vllm.yaml")))


@pytest.fixture(scope="module")
def parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


@pytest.mark.parametrize("line", LINES)
def test_the_gpus_of_a_node_are_found_in_any_spelling(words, line):
    flags = normalise(words(line))
    assert Topology.of(flags).gpus_per_node == LINES[line] and normalise(flags) == flags


@pytest.mark.parametrize(
    ("line", "writer", "is_shared"),
    [
        ("-tp 4 -pp 2", 4, False),
        ("-tp 16 -n 2", 0, False),
        ("-tp 8 -pp 3 -n 3", 16, True),
        ("-dp 16 -n 2", 0, True),
    ],
)
def test_the_channel_is_shared_if_a_writer_is_on_another_node(line, writer, is_shared):
    topology = Topology.of(normalise(line.split()))
    assert (topology.writer, topology.needs_shared_channel) == (writer, is_shared)


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES)
def test_vllm_reads_the_same_from_both_spellings(parser, words, line):
    assert parser.parse_args(["m", *normalise(words(line))]) == parser.parse_args(
        ["m", *words(line)]
    )


@pytest.mark.slow
def test_the_tables_of_flags_are_vllms(parser):
    actions = parser._option_string_actions
    assert all(actions[short] is actions[name] for short, name in SHORT.items())
    assert actions.keys() >= KNOWN
    names = [name for name in actions if name.startswith("--") and name != "--config"]
    assert [name for name in names if normalise([name]) != [name]] == []
    switches = {name for name in names if actions[name].nargs == 0} - {"--help"}
    assert {
        n for n in switches if not n.startswith("--no-") and f"--no-{n[2:]}" not in actions
    } <= ONLY_ON


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--prefill_context 2", "prefill context parallelism"),
        ("-dp 4 -dpr 0", "balances the ranks itself"),
        ("--speculative-config.method mtp", "only prefills"),
        ("--enable-dbo", "micro-batches"),
        ("-dp 2 -dpe", "balances the ranks itself"),
        ("--runner pooling", "a model that generates"),
        ("--data-par 2", "spell it out"),
        ("-tp two", "not a number"),
        ("-tp 3 --nnodes 2", "does not divide"),
        ("vllm serve another/model -tp 2", "but --model is"),
        ("--config missing.yaml", "cannot read"),
    ],
)
@pytest.mark.parametrize("command", ["run", "submit"])
def test_a_flag_that_cannot_work_is_refused_before_planning(
    tmp_path, capsys, command, line, reason
):
    flags = job_flags(tmp_path, tmp_path / "dump", 2, engine="vllm")
    refused = call(capsys, command, *flags, "--", *line.split())
    assert refused.status == 2 and reason in refused.err and not (tmp_path / "dump").exists()


@pytest.mark.parametrize("line", ["--api-k SECRET", "--hf_tok=SECRET", "--config {config}"])
def test_no_spelling_of_a_key_is_stored(tmp_path, capsys, words, line):
    (tmp_path / "vllm.yaml").write_text("api_key: SECRET")
    flags = job_flags(tmp_path, tmp_path / "dump", 2, engine="vllm")
    assert call(capsys, "submit", *flags, "--dry-run", "--", *words(line)).status == 2
    for command in "plan", "run":
        call(capsys, command, *flags, "--deadline", "0s", "--", *words(line))
        stored = contents(tmp_path / "dump")
        assert stored and not any(b"SECRET" in data for data in stored.values())


def test_a_dotted_key_joins_the_plugins_own(tmp_path):
    config = ServeConfig(
        model=tiny_model(), channel_dir=tmp_path, vllm_args=["--additional-config.x", "1"]
    )
    assert json.loads(server_process(config)[0][-1]).keys() == {"x", "hsdump"}


def test_a_headless_node_gets_its_address_and_no_rust_front_end(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    line = "-dp 2 -n 2 -r 1 --headless --data-parallel-start-rank 1 --master-addr localhost"
    config = ServeConfig(model=tiny_model(), channel_dir=tmp_path, vllm_args=line.split())
    env = server_process(config)[1]
    assert (env["VLLM_HOST_IP"], env["VLLM_USE_RUST_FRONTEND"]) == ("127.0.0.1", "0")


def test_a_first_node_whose_name_is_loopback_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    monkeypatch.setattr("socket.gethostname", lambda: "localhost")
    with pytest.raises(UsageError, match=r"cannot reach localhost at 127\.0\.0\.1: set VLLM_HOST"):
        FirstNodeServer(Node(0, tmp_path), ModelOptions(model=tiny_model()), ServerOptions())


def test_a_model_that_would_skip_late_layers_is_told_not_to(tmp_path):
    values = json.loads((tiny_model() / "config.json").read_text())
    values |= {"model_type": "not_in_transformers", "architectures": ["DeepseekV41ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(values))
    assert (
        "--no-swa-bounded-replay"
        in server_process(ServeConfig(model=tmp_path, channel_dir=tmp_path))[0]
    )


def test_a_pasted_line_keeps_its_meaning_and_its_trust():
    line = shlex.split("vllm serve m \\\n  --trust-remote-code \\\n  -tp 8")
    config = read_flags(
        parse(["submit", "--model", "m", "--input-file", "i", "--output-dir", "o", "--", *line]),
        SubmitConfig,
    )
    assert config.vllm_flags == [
        "--model",
        "m",
        "--trust-remote-code",
        "--tensor-parallel-size",
        "8",
    ]
    assert config.trust_remote_code
    with pytest.raises(UsageError, match="private socket"):
        require_private(normalise(["--api-key=k"]))


def recipe_flags(path):
    config = read_flags(parse(["submit", "--config", str(path), "--input-file", "i"]), SubmitConfig)
    return config, ["--nnodes", str(config.nodes_per_task), *config.vllm_flags]


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_can_be_captured_and_fits_its_nodes(path):
    config, flags = recipe_flags(path)
    require_capturable(flags)
    require_private(flags)
    assert Topology.of(flags).gpus_per_node in (1, 8) and config.engine == "vllm"


@pytest.mark.slow
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_vllm_takes_a_recipes_flags(parser, path):
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    _, flags = recipe_flags(path)
    parser.parse_args(["m", *flags])
    assert flag_value(flags, "--reasoning-parser") in (
        None,
        *ReasoningParserManager.list_registered(),
    )
    assert flag_value(flags, "--tool-call-parser") in (None, *ToolParserManager.list_registered())


def test_a_config_file_may_come_from_windows_and_have_empty_values(tmp_path):
    (tmp_path / "vllm.yaml").write_bytes(b"\xef\xbb\xbfseed:\r\nhf-overrides:\r\n  a: 1\r\n")
    assert normalise(["--config", str(tmp_path / "vllm.yaml")]) == ["--hf-overrides", '{"a": 1}']


@pytest.mark.parametrize("indent", ["\t", "\xa0"])
def test_a_config_file_with_a_wrong_indent_is_refused_by_line(tmp_path, indent):
    (tmp_path / "vllm.yaml").write_text(f"hf-overrides:\n{indent}a: secret\n", "utf-8")
    with pytest.raises(UsageError, match="line 2") as refusal:
        normalise(["--config", str(tmp_path / "vllm.yaml")])
    assert "secret" not in str(refusal.value)
