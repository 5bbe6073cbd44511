"""What `score` decides before a server starts: the drafter, its target and the prompts."""

import json
import shutil

import pytest
import torch
from aiohttp import web
from safetensors.torch import save_file

import hsdump
from hsdump.cli.main import parse
from hsdump.jobs.score.drafter import find_drafter
from support.commands import call
from support.data import write_jsonl
from support.masks import save_byte_tokenizer
from support.models import tiny_model
from support.stub_vllm import Stub

SIZES = {"hidden_size": 128, "vocab_size": 512}
EAGLE = {"architectures": ["LlamaForCausalLMEagle3"], **SIZES}
TEMPLATE = "{% for turn in messages %}{{ turn.content }}</s>{% endfor %}"


def folder_with(folder, config, weight="fc.weight"):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({weight: torch.zeros(1)}, folder / "model.safetensors")
    return folder


def speculators_config(algorithm, target):
    own = {
        "verifier": {"name_or_path": str(target)},
        "proposal_methods": [{"speculative_tokens": 7}],
    }
    config = {"speculators_model_type": algorithm, "speculators_config": own}
    return config | {"transformer_layer_config": SIZES}


@pytest.fixture
def prompts(tmp_path):
    return write_jsonl(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6, 7]}])


@pytest.fixture
def refusal(capsys):
    def refusal(*words):
        outcome = call(capsys, "score", *words)
        assert outcome.status == 2 and "Starting vLLM" not in outcome.err
        return outcome.errors[0]

    return refusal


@pytest.mark.parametrize(
    ("config", "weight", "method", "count"),
    [
        (EAGLE, "fc.weight", "eagle3", 3),
        ({"architectures": ["LlamaForCausalLM"]}, "midlayer.hidden_norm.weight", "eagle3", 3),
        ({"architectures": ["LlamaForCausalLM"]}, "fc.weight", "eagle", 3),
        ({"architectures": ["DFlashDraftModel"], "block_size": 16}, "fc.weight", "dflash", 15),
        ({"architectures": ["Qwen3DSparkModel"], "block_size": 7}, "fc.weight", "dspark", 7),
        (speculators_config("dflash2", "a/b"), "fc.weight", "dflash", 7),
        ({"architectures": ["Qwen3ForCausalLM"]}, "lm_head.weight", None, 3),
    ],
)
def test_the_method_is_told_from_the_files(tmp_path, config, weight, method, count):
    drafter = find_drafter(str(folder_with(tmp_path / "d", config, weight)))
    found = drafter.speculative_config(is_target=False)
    assert (found.get("method"), found["num_speculative_tokens"]) == (method, count)


def test_a_model_with_an_mtp_head_drafts_for_itself(tmp_path):
    config = {"model_type": "glm4_moe", "num_nextn_predict_layers": 1}
    drafter = find_drafter(str(folder_with(tmp_path / "d", config, "lm_head.weight")))
    assert drafter.speculative_config(is_target=True) == {
        "method": "mtp",
        "num_speculative_tokens": 3,
    }


def test_what_is_no_drafter_is_refused(tmp_path, prompts, refusal):
    no_weights = folder_with(tmp_path / "no-weights", EAGLE)
    (no_weights / "model.safetensors").unlink()
    damaged = folder_with(tmp_path / "damaged", EAGLE)
    (damaged / "config.json").write_text("[1")
    others = folder_with(tmp_path / "other", {"port": 80}), folder_with(tmp_path / "list", [1])
    for name in tmp_path, prompts, tmp_path / "missing", no_weights, damaged, *others, tiny_model():
        assert f"{name} is no drafter" in refusal(name, "-i", prompts)


def test_a_drafter_of_another_target_is_refused(tmp_path, prompts, refusal):
    flags = "-i", prompts, "--model", tiny_model()
    for number, (change, fault) in enumerate(
        [
            ({"hidden_size": 64}, "its hidden size is 64, not 128"),
            ({"vocab_size": 32000}, "its vocabulary is 32000, not 512"),
            ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, "it reads layer 29"),
        ]
    ):
        assert fault in refusal(folder_with(tmp_path / str(number), EAGLE | change), *flags)
    twin = folder_with(tmp_path / "twin", speculators_config("eagle3", tiny_model(seed=1)))
    assert f"was trained for {tiny_model(seed=1)}, not {tiny_model()}" in refusal(twin, *flags)
    assert "give --model" in refusal(folder_with(tmp_path / "bare", EAGLE), "-i", prompts)


def test_settings_that_cannot_work_are_refused(tmp_path, prompts, refusal):
    own = folder_with(tmp_path / "d", EAGLE), "--model", tiny_model()
    (tmp_path / "mine.png").write_text("a photo")
    assert "found no prompts" in refusal(*own)
    assert "is no dump or view" in refusal(own[0], prompts)
    assert "is for --input-file" in refusal(own[0], tmp_path, "--thinking")
    for flags, message in [
        (["--plot", tmp_path / "mine.png"], "is no plot of hsdump's"),
        (["--plot", tmp_path / "plot.txt"], "must end in .png"),
        (["--speed", "--base-url", "http://127.0.0.1:1"], "need servers that hsdump starts"),
        (["--concurrency", "4"], "no effect without --speed"),
        (["--", "--speculative-config", '{"model": "ngram"}'], "names another model"),
    ]:
        assert message in refusal(*own, "-i", prompts, *flags)


def test_a_flag_may_stand_between_the_drafter_and_the_dump():
    args = parse(["score", "drafter", "--json", "dump"])
    assert (args.drafter, args.dump, args.json) == ("drafter", "dump", True)


def asked_of(model, **settings):
    """Score on a stand-in that notes its prompts, and accepts one draft of two."""
    stub, asked = Stub(str(model)), []

    async def answer(body):
        asked.append(body["prompt"])
        choice = {
            "finish_reason": "stop",
            "prompt_token_ids": body["prompt"],
            "token_ids": [5, 6, 2],
        }
        rounds = {"per_step_accepted": [1], "per_step_drafted": [2]}
        rounds |= {"num_spec_steps": 1, "num_spec_tokens": 2}
        return web.json_response({"choices": [choice], "metrics": {"speculative_decoding": rounds}})

    stub.before = answer
    with stub.serving():
        result = hsdump.score(hsdump.ScoreConfig(drafter="ngram", base_url=stub.url, **settings))
    assert (result.served_length, result.proof.status) == (2, "skipped")
    return asked


def test_a_prompt_is_all_before_one_of_a_conversations_answers(tmp_path):
    from transformers import AutoTokenizer

    model = save_byte_tokenizer(shutil.copytree(tiny_model(), tmp_path / "m"), template=TEMPLATE)
    roles = "user", "assistant", "user", "assistant"
    chat = [{"role": role, "content": text} for role, text in zip(roles, "abcd", strict=True)]
    rows = [{"id": n, "messages": chat} for n in range(20)] + [{"turns": ["x", "y"]}]
    asked = asked_of(model, input_file=write_jsonl(tmp_path / "chats.jsonl", rows))
    texts = set(AutoTokenizer.from_pretrained(model).batch_decode(asked))
    assert len(asked) == 3 and texts == {"a</s>", "a</s>b</s>c</s>", "x</s>"}


def test_samples_of_one_prompt_are_scored_as_one_conversation(tmp_path):
    mask = [0, 0] + [1] * 10
    rows = [{"input_ids": [9, 9 + n % 2] + [20 + n] * 10, "loss_mask": mask} for n in range(8)]
    files = {"input_file": write_jsonl(tmp_path / "a.jsonl", rows), "output_dir": tmp_path / "dump"}
    hsdump.plan(hsdump.RunConfig(model=tiny_model(), **files))
    assert hsdump.status(tmp_path / "dump").pending == 8
    assert sorted(asked_of(tiny_model(), dump=tmp_path / "dump")) == [[9, 9], [9, 10]]


def test_a_plan_without_states_gives_a_seeded_sample(tmp_path):
    masks = [0, 0, 1, 0] + [1] * 8, [1] * 12, [0] + [1] * 11
    rows = [{"input_ids": [9 + n] * 12, "loss_mask": masks[n % 3]} for n in range(60)]
    files = {"input_file": write_jsonl(tmp_path / "a.jsonl", rows), "output_dir": tmp_path / "dump"}
    hsdump.plan(hsdump.RunConfig(model=tiny_model(), **files))
    first, again, other = (
        sorted(asked_of(tiny_model(), dump=tmp_path / "dump", sample=30, seed=seed))
        for seed in (1, 1, 2)
    )
    assert first == again != other and len({ids[0] for ids in first}) == 30
    assert {((ids[0] - 9) % 3, len(ids)) for ids in first} == {(0, 2), (0, 4), (1, 6), (2, 6)}


def test_a_server_that_reports_no_rounds_is_refused(prompts, refusal):
    with Stub(str(tiny_model())).serving() as stub:
        message = refusal("ngram", "-i", prompts, "--base-url", stub.url)
    assert "--per-request-spec-decode-metrics detailed" in message
