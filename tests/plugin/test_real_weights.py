"""SmolLM2 on real vLLM: chats, `send`, and ModelOpt's one-file protocol."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from hsdump.engines.vllm.serving import KEYED_ROUTES
from support.commands import call, state_files
from support.data import dump_rows, verify_strictly, write_jsonl
from support.models import SMOL
from support.servers import serve

pytestmark = pytest.mark.vllm
SYSTEM = " ".join(
    f"Rule {n}: answer question {n} in plain words, with one example." for n in range(20)
)


def chat(question, answer="Salt water is denser, so things float higher in it.", system=None):
    turns = [("system", system), ("user", question), ("assistant", answer)]
    return [{"role": role, "content": text} for role, text in turns if text]


def test_chats_with_one_system_prompt_longer_than_a_step(smol_server, tmp_path):
    questions = ["Why do ships float?", "Why is swimming easier in the sea?", "What is brine?"]
    rows = [{"messages": chat(question, system=SYSTEM)} for question in questions]
    result = dump_rows(tmp_path, [*rows, rows[0], {"messages": chat("Hi")}], **smol_server.options)
    assert result.conversations == 5 and result.computed_tokens < 0.6 * result.tokens
    checked = verify_strictly(tmp_path / "dump")
    assert (checked.faults, checked.num_compared) == ([], 5)


def test_send_keeps_modelopts_folders_and_names(smol_server, tmp_path, capsys):
    rows = [
        {"conversation_id": "First", "conversations": chat("Why do ships float?")},
        {"uuid": "second", "conversations": chat("What is brine?")},
        {"conversations": chat("What is the Dead Sea?")},
        {"conversation_id": "../first", "conversations": chat("Is ice lighter than water?")},
        {"conversation_id": "long", "conversations": chat("Why?", system=SYSTEM)},
        {"conversation_id": "theirs", "conversations": chat("Who wrote this file?")},
    ]
    (tmp_path / "in").mkdir()
    write_jsonl(tmp_path / "in" / "train-00002-00004.jsonl", rows)
    write_jsonl(tmp_path / "in" / "train-00003-00004.jsonl", rows)  # another process's share
    folder = tmp_path / "out" / "train-00002-00004"
    folder.mkdir(parents=True)
    theirs = {"input_ids": torch.arange(12), "conversation_id": "theirs"}
    theirs |= {"hidden_states": torch.ones(12, 576), "aux_hidden_states": torch.ones(12, 3 * 576)}
    torch.save(theirs, folder / "theirs.pt")  # as the original script writes it
    command = ["send", "--model", SMOL, "--model_card", SMOL, *smol_server.flags]
    command += ["--input-file", tmp_path / "in", "--output-dir", tmp_path / "out"]
    command += [
        "--num-shards",
        4,
        "--shard-id-begin",
        1,
        "--shard-id-step",
        2,
        "--max-seq-len",
        100,
    ]

    trial = call(capsys, *command, "--debug-max-num-conversations", 1)
    assert trial.out.splitlines()[0] == "1 rows: 1 dumped."
    assert trial.status == 1 and "train-00004-00004.jsonl does not exist" in trial.err
    before = state_files(tmp_path / "out")
    whole = call(capsys, *command)
    assert whole.out.splitlines()[0] == "6 rows: 3 dumped, 2 dumped before, 1 skipped (too_long)."
    assert state_files(tmp_path / "out").items() > before.items()
    assert call(capsys, *command).out.startswith("6 rows: 5 dumped before")

    (folder / "theirs.pt").unlink()
    ids = {
        p.name: torch.load(p, weights_only=True)["conversation_id"] for p in tmp_path.rglob("*.pt")
    }
    assert {path.parent for path in tmp_path.rglob("*.pt")} == {folder}
    assert [ids.pop(f"{name}.pt") for name in ("First", "second", "00000002")] == [
        "First",
        "second",
        "00000002",
    ]
    assert list(ids.values()) == ["../first"]
    assert verify_strictly(tmp_path / "out", model=SMOL).faults == []


def test_an_openai_client_on_the_one_file_protocol(smol_files, tmp_path):
    meta, out = tmp_path / "meta.json", tmp_path / "out"
    flags = "--legacy-meta-file", meta, "--api-key", "a-key", "--max-model-len", 1024
    flags += "--middleware", KEYED_ROUTES  # as `serve` adds for a --host beyond loopback
    with serve(SMOL, *flags, "--max-num-batched-tokens", 128, "--max-num-seqs", 8) as server:
        client = openai.OpenAI(base_url=server.url, api_key="a-key")

        asked = {"model": SMOL, "prompt": "Hello", "max_tokens": 1}
        for route, status in ("/v1/completions", 401), ("/invocations", 404):
            url = server.url.removesuffix("/v1") + route
            assert httpx.post(url, json=asked, trust_env=False).status_code == status

        def send(name, *prompts):
            output = out / f"{name}.pt"
            meta.write_text(json.dumps({"conversation_id": name, "output_file": str(output)}))
            with ThreadPoolExecutor() as pool:
                replies = list(pool.map(complete, prompts))
            meta.unlink()
            return output, replies[0].usage.prompt_tokens

        def complete(prompt):
            return client.completions.create(model=SMOL, prompt=prompt, max_tokens=1, temperature=0)

        for name in ("first", "again"):
            output, count = send(name, SYSTEM)
            saved = torch.load(output, weights_only=True)  # it is there when the reply is
            assert saved["conversation_id"] == name
            assert saved["aux_hidden_states"].shape == (count, 3 * 576) and count > 128
        assert not send("overlap", SYSTEM, "Then again. " + SYSTEM)[0].exists()
        assert "overlap" in server.log_file.read_text()
        assert complete("No meta file, so no dump.").choices
        assert send("after", "The protocol goes on working after that.")[0].exists()
    checked = verify_strictly(out, model=SMOL)
    assert (checked.faults, checked.num_compared) == ([], 3)
