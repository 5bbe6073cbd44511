"""A dump remembers --trust-remote-code only for the code for which it was given."""

import json
import shutil

import pytest

import hsdump
from support.data import token_rows, write_jsonl
from support.models import tiny_model

COMMIT = "ab" * 20
TRUST = [{"trust_remote_code": True}, {"vllm_args": ["--trust_remote_code"]}]


@pytest.fixture(params=TRUST, ids=["hsdump's flag", "vLLM's flag"])
def resume(request, tmp_path):
    """Plan with trust. The result tells whether a resume with these settings has that trust."""
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "own.py").write_text("# sound")
    rows, root = write_jsonl(tmp_path / "rows.jsonl", token_rows(2)), tmp_path / "dump"
    hsdump.plan(hsdump.RunConfig(model=model, input_file=rows, output_dir=root, **request.param))

    def is_trusted(**given):
        config = hsdump.RunConfig(output_dir=root, **given)
        return config.trust_remote_code or "--trust-remote-code" in config.vllm_flags

    return is_trusted


def test_a_folder_is_trusted_wherever_it_is_until_its_code_changes(resume, tmp_path):
    moved = shutil.copytree(tmp_path / "model", tmp_path / "moved")
    assert resume() and resume(model=moved)
    assert not resume(model=tiny_model()) and not resume(model="someone/else")
    (tmp_path / "model" / "own.py").write_text("# other")
    assert not resume() and resume(trust_remote_code=True)


@pytest.mark.parametrize("flag", ["--code_revision", "--hf-config-path"])
def test_no_flag_of_vllms_brings_other_code_under_that_trust(resume, flag):
    assert not resume(vllm_args=[flag, "other"])


def test_a_hub_model_is_trusted_at_one_commit_also_by_a_dump_of_the_first_release(resume, tmp_path):
    settings, command = (tmp_path / "dump" / name for name in ("dump.json", "command.json"))
    on_hub = {"model": "some/model", "revision": COMMIT}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | on_hub))
    command.write_text(json.dumps(json.loads(command.read_text()) | {"trusted_code": None}))
    assert resume() and resume(**on_hub)
    assert not resume(model="some/model")  # its main branch may have moved
    assert not resume(revision="cd" * 20)
    assert not resume(model="other/model", revision=COMMIT)
