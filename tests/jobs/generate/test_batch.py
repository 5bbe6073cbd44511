"""`batch` on real vLLM: against `vllm run-batch`, on pooling models, and as Dynamo's batch mode."""

import asyncio
import json
import subprocess
import sys
import urllib.request

import pytest

import hsdump
from hsdump.cli.main import main
from hsdump.engines.vllm.command import serve_environment
from hsdump.jobs.generate.openai_job import OpenAIAnswerer
from support.data import write_jsonl
from support.generation import chat, read_lines, request
from support.models import save_tiny_bert
from support.servers import free_port

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
CHAT = "/v1/chat/completions"


def without_random_parts(row):
    assert row.pop("id").startswith("vllm-")
    assert row["response"].pop("request_id").startswith("vllm-batch-")
    for key in ("id", "created", "system_fingerprint"):  # the last is a hash of the launch flags
        (row["response"]["body"] or {}).pop(key, None)
    return row


def test_rows_equal_those_of_vllm_run_batch(command, thinker, thinker_model, tmp_path):
    body = {"model": str(thinker_model), "messages": chat("Héllo"), "temperature": 0}
    rows = [
        request("long", CHAT, **body, max_tokens=10),
        request("short", CHAT, **body, max_completion_tokens=2) | {"extra": 1},
        request("model", CHAT, **body | {"model": "other"}),
        request("too long", CHAT, **body, max_tokens=9999),
        request("stream", CHAT, **body, stream=True),
        request("embed", "/v1/embeddings", input="Hello"),
        request("score", "/v1/score", text_1="a", text_2="b"),
        request("rerank", "/v2/rerank", query="a", documents=["b"]),
        request("audio", "/v1/audio/transcriptions", file_url="data:audio/wav;base64,AAAA"),
        request("unknown", "/v1/other", **body),
    ]
    ours = command.lines("batch", rows, *thinker.flags)
    theirs = tmp_path / "theirs.jsonl"
    line = [sys.executable, "-m", "vllm.entrypoints.openai.run_batch", "--model", thinker_model]
    line += ["-i", command.input, "-o", theirs, "--enforce-eager", *thinker.engine]
    subprocess.run(line, env=serve_environment([]), check=True, timeout=600)
    ours, expected = ([*map(without_random_parts, each)] for each in (ours, read_lines(theirs)))
    for row in (ours[-1], expected[-1]):  # each goes on to list its own routes
        assert row.pop("error").startswith("URL /v1/other ")
    assert ours == expected
    assert [row["response"]["status_code"] for row in ours] == [200, 200, 404, *[400] * 7]


def test_embeddings_on_a_server_of_its_own(command, tmp_path):
    model, tokenizer = save_tiny_bert(tmp_path / "bert", "BertModel")
    rows = [
        request("e", "/v1/embeddings", input="a red fox"),
        request("c", CHAT, messages=chat("a")),
    ]
    flags = "--model", tmp_path / "bert", "--dtype", "float32"
    embedded, refused = command.lines("batch", rows, *flags)
    first = model(**tokenizer("a red fox", return_tensors="pt")).last_hidden_state[0, 0]
    vector = embedded["response"]["body"]["data"][0]["embedding"]
    assert vector == pytest.approx((first / first.norm()).tolist(), abs=1e-4)
    assert refused["error"] == f"Model does not support endpoint: {CHAT}"


@pytest.mark.extended
def test_score_and_rerank(command, tmp_path):
    model, tokenizer = save_tiny_bert(tmp_path / "bert", "BertForSequenceClassification")

    def score(document):
        return (
            model(**tokenizer("which fox", document, return_tensors="pt")).logits.sigmoid().item()
        )

    documents = sorted(["cats purr", "a red fox"], key=score)
    expected = [*map(score, documents)]
    assert expected[1] - expected[0] > 0.01
    rows = [
        request("s", "/v1/score", text_1="which fox", text_2=documents),
        request("r", "/rerank", query="which fox", documents=documents),
    ]
    lines = command.lines("batch", rows, "--model", tmp_path / "bert", "--dtype", "float32")
    scored, ranked = (line["response"]["body"] for line in lines)
    assert [item["score"] for item in scored["data"]] == pytest.approx(expected, abs=1e-3)
    assert [item["index"] for item in ranked["results"]] == [1, 0]


def test_completions_and_metrics(command, thinker, monkeypatch):
    port = free_port()
    scrapes, answer = [], OpenAIAnswerer.answer

    def scrape():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            scrapes.append(reply.read().decode())

    async def scrape_first(self, row, endpoint):
        await asyncio.to_thread(scrape)
        return await answer(self, row, endpoint)

    monkeypatch.setattr(OpenAIAnswerer, "answer", scrape_first)
    rows = [request(at, prompt="One, two,", max_tokens=1, temperature=0) for at in range(2)]
    flags = ("--enable-metrics", "--url", "127.0.0.1", "--port", port, "--max-inflight", 1)
    lines = command.lines("batch", rows, *thinker.flags, *flags)
    assert lines[0]["response"]["body"]["choices"][0]["text"] == " three"
    assert 'hsdump_batch_rows{status="done"} 1.0' in scrapes[1]
    assert "vllm:generation_tokens_total" in scrapes[1]


def test_dynamo_rows(tmp_path, thinker, thinker_model, reference, capsys):
    texts = ["Say hi", "word " * 300, "Name a colour"]
    source = write_jsonl(
        tmp_path / "in.jsonl", [{"text": t, "tokens_in": 99, "x": 1} for t in texts]
    )
    template = tmp_path / "template.json"
    settings = {"model": str(thinker_model), "temperature": 0, "max_completion_tokens": 3}
    template.write_text(json.dumps(settings))
    assert (
        main(["batch", "-i", str(source), *thinker.flags, "--request-template", str(template)]) == 1
    )
    lines = sorted(read_lines(tmp_path / "output.jsonl"), key=lambda line: line["index"])
    assert [line["text"] for line in lines] == texts[::2]
    for line in lines:
        assert list(line)[1:] == [
            *("text", "response", "tokens_in", "tokens_out", "elapsed_ms", "finish_reason")
        ]
        counts = [len(reference.tokenizer.encode(line[key])) for key in ("text", "response")]
        assert [line["tokens_in"], line["tokens_out"]] == counts
    assert [error["row"] for error in read_lines(tmp_path / "output.errors.jsonl")] == [1]
    out, err = capsys.readouterr()
    assert "Ran 3 rows" in out and "1 with an error" in out and "Saved row 2:" in err
    assert f"Tokens out: {sum(line['tokens_out'] for line in lines)} (" in out


def test_dynamos_default_limit_fits_a_small_context(tmp_path, thinker):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "word " * 240}])
    summary = hsdump.batch(hsdump.BatchConfig(input_file=source, base_url=thinker.url))
    assert summary.done == 1
