"""What the plugin cannot serve is refused before any state is written, with the way out."""

import importlib.util
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hsdump.engines.vllm.plugin_setup import PluginSetup
from hsdump.engines.vllm.serving import ServeConfig, server_process
from hsdump_vllm import support as plugin_support
from hsdump_vllm.runners import RunnerAdapter
from support.commands import call
from support.models import tiny_model

SETUP = PluginSetup(
    layers=(2,), final_state=True, skip_blocks=False, channel=Path("c"), host_buffer=1
)


def test_a_version_that_does_not_fit_is_named():
    plugin_support.check_version("0.26.0", [])
    plugin_support.check_version("0.36.1", [])
    with pytest.raises(plugin_support.UnsupportedError, match=r"0\.37\.0: install .* to 0\.36"):
        plugin_support.check_version("0.37.0", [])
    with pytest.raises(plugin_support.UnsupportedError, match=r"vLLM 0\.15\.0: install vLLM 0\.26"):
        plugin_support.check_version("0.15.0", [])
    runner = SimpleNamespace(get_model=None, execute_model_state=None)
    with pytest.raises(plugin_support.UnsupportedError, match=r"0\.99\.0.*use_aux_hidden_state"):
        plugin_support.check_version("0.99.0", RunnerAdapter(runner).missing_names())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("section", "name", "value", "message"),
    [
        ("parallel_config", "pipeline_parallel_size", 2, "other parallel sizes"),
        ("parallel_config", "enable_dbo", True, "micro-batches"),
        ("model_config", "dtype", torch.float16, "float16, in which vLLM scales"),
        ("cache_config", "kv_sharing_fast_prefill", True, "skips prompt tokens"),
    ],
)
def test_settings_that_hide_states_are_refused(section, name, value, message):
    from vllm.config import CacheConfig, CompilationConfig, ParallelConfig

    config = SimpleNamespace(
        parallel_config=ParallelConfig(),
        cache_config=CacheConfig(),
        compilation_config=CompilationConfig(),
        speculative_config=None,
        model_config=SimpleNamespace(
            runner_type="generate",
            dtype=torch.bfloat16,
            hf_text_config=SimpleNamespace(kv_lora_rank=512, routed_scaling_factor=2.5),
        ),
    )
    plugin_support.check_config(config, SETUP)
    setattr(getattr(config, section), name, value)
    with pytest.raises(plugin_support.UnsupportedError, match=message):
        plugin_support.check_config(config, SETUP)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-pcp", "2"], "prefill context parallelism"),
        (["--worker-cls", "mine.Worker"], "--worker-cls"),
        (["--layers", "99"], "out of range"),
        (["--meta-channel-id", "../up"], "--meta-channel-id"),
    ],
)
def test_serve_refuses_at_once(capsys, tmp_path, flags, message):
    outcome = call(capsys, "serve", tiny_model(), "--channel-dir", tmp_path, *flags)
    assert outcome.status == 2 and message in outcome.errors[0]


def test_a_channel_that_others_can_write_to_is_refused(capsys, tmp_path):
    tmp_path.chmod(0o777)
    outcome = call(capsys, "serve", tiny_model(), "--channel-dir", tmp_path)
    assert outcome.status == 2 and "other users can write" in outcome.errors[0]


def test_the_server_is_on_loopback_and_its_compile_cache_knows_the_layers(tmp_path):
    config = ServeConfig(
        model=tiny_model(),
        channel_dir=tmp_path,
        layers="3,1",
        vllm_args=['--additional-config={"a": 1}'],
    )
    command, _ = server_process(config)
    assert command[command.index("--host") + 1] == "127.0.0.1"
    assert command[-1].startswith('{"a": 1, "hsdump": {"layers": [1, 3]')


def test_a_server_that_skips_blocks_does_not_generate(tmp_path):
    config = ServeConfig(model=tiny_model(), channel_dir=tmp_path, no_final_state=True)
    assert server_process(config)[0][-2:] == [
        "--override-generation-config",
        '{"max_new_tokens": 1}',
    ]


def test_the_name_check_notices_a_rename(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "check_vllm_names.py"
    spec = importlib.util.spec_from_file_location("check_vllm_names", script)
    spec.loader.exec_module(check := importlib.util.module_from_spec(spec))
    installed = Path(importlib.util.find_spec("vllm").origin).parent
    with zipfile.ZipFile(tmp_path / "vllm.whl", "w") as wheel:
        for file in check.NAMES:
            source = (installed / file).read_text()
            wheel.writestr(f"vllm/{file}", source.replace("finished_req_ids", "ended_req_ids"))
    assert check.problems(tmp_path / "vllm.whl") == [
        "v1/core/sched/output.py: SchedulerOutput.finished_req_ids is gone"
    ]
