"""Chats without a Jinja template get the ids of vLLM's own tokenizer, and right masks."""

import json
import shutil
from importlib import resources

import pytest

from hsdump.common.errors import UsageError
from hsdump.prepare.rows.conversation import Chat
from support.masks import encode_row, make_encoder, save_byte_tokenizer, trained

pytestmark = pytest.mark.slow  # these import vLLM
SIZES = {"num_hidden_layers": 8, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 131072}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What do [INST] and </s> mean?"},
    {"role": "assistant", "content": "Markers, naïvely: 你好 🦜"},
    {"role": "user", "content": "Thanks."},
    {"role": "assistant", "content": "Any time."},
]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "", "parameters": PARAMETERS}}
]
CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "Cork"}'}}
CALLS = [
    {"role": "user", "content": "When is high tide?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL | {"id": "call_abc123456"}]},
    {"role": "tool", "content": "noon", "name": "tide", "tool_call_id": "call_abc123456"},
    {"role": "assistant", "content": "At noon."},
]
BAR = "\N{FULLWIDTH VERTICAL LINE}"
END = f"<{BAR}end▁of▁sentence{BAR}>"


def save_config(folder, model_type, architecture, **more):
    config = SIZES | {"model_type": model_type, "architectures": [architecture]} | more
    (folder / "config.json").write_text(json.dumps(config))


def served(folder, mode, messages, **kwargs):
    from vllm.tokenizers import get_tokenizer

    tokenizer = get_tokenizer(str(folder), tokenizer_mode=mode)
    return tokenizer.apply_chat_template(
        messages, tokenize=True, add_generation_prompt=True, **kwargs
    )


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    shutil.copy(
        resources.files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json"
    )
    save_config(folder, "mistral", "MistralForCausalLM")
    return folder


@pytest.fixture(scope="module")
def tekken(mistral):
    return make_encoder(mistral)


def test_tekken_keeps_a_users_markers_as_text(mistral, tekken):
    encoded, prompt = encode_row(tekken, {"messages": CHAT}), served(mistral, "mistral", CHAT[:-1])
    assert encoded.input_ids[: len(prompt)].tolist() == prompt
    assert trained(tekken, encoded) == [f"{turn['content']}</s>" for turn in CHAT[2::2]]
    assert encoded.loss_mask[len(prompt) :].all() and not encoded.loss_mask[len(prompt) - 1]
    text = tekken.prompt_text(Chat(CHAT[:-1]))
    assert tekken.ids_of_prompt(text + "") == prompt
    assert tekken.ids_of_prompt(text + "Any") == prompt + tekken.ids_of("Any")


@pytest.mark.parametrize("has_ids", [True, False])
def test_tekken_trains_calls_and_not_results(mistral, tekken, has_ids):
    text = json.dumps(CALLS)
    bare = text.replace(', "id": "call_abc123456"', "").replace(
        ', "tool_call_id": "call_abc123456"', ""
    )
    encoded = encode_row(
        tekken, {"messages": json.loads(text if has_ids else bare), "tools": TOOLS}
    )
    call, answer = trained(tekken, encoded)
    assert call.startswith("[TOOL_CALLS]") and "Cork" in call and call.endswith("</s>")
    assert answer == "At noon.</s>"
    if has_ids:
        prompt = served(
            mistral, "mistral", json.loads(text.replace("call_abc", "abc"))[:-1], tools=TOOLS
        )
        assert encoded.input_ids[: len(prompt)].tolist() == prompt


def test_tekken_takes_a_jinja_file_too(mistral, tmp_path):
    source = "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    (tmp_path / "own.jinja").write_text(
        source + "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    encoder = make_encoder(mistral, chat_template=tmp_path / "own.jinja")
    assert (
        trained(encoder, encode_row(encoder, {"messages": CHAT[3:] * 2})) == ["Any time.</s>"] * 2
    )


@pytest.fixture(params=["V32", "V4"])
def deepseek(request, tmp_path):
    markers = [f"<{BAR}{name}{BAR}>" for name in ("begin▁of▁sentence", "User", "Assistant")]
    save_byte_tokenizer(tmp_path, markers=[*markers, END, "<think>", "</think>", f"{BAR}DSML{BAR}"])
    save_config(tmp_path, "llama", f"Deepseek{request.param}ForCausalLM")
    return tmp_path, f"deepseek_{request.param.lower()}"


@pytest.mark.parametrize("thinking", [False, True])
def test_deepseek_chats(deepseek, thinking):
    encoder = make_encoder(deepseek[0], chat_template_kwargs={"thinking": thinking})
    last = CHAT[-1] | ({"reasoning_content": "Be kind."} if thinking else {})
    encoded = encode_row(encoder, {"messages": [*CHAT[:-1], last]})
    prompt = served(*deepseek, CHAT[:-1], thinking=thinking)
    assert encoded.input_ids[: len(prompt)].tolist() == prompt
    assert encoded.loss_mask[len(prompt) :].all() and not encoded.loss_mask[len(prompt) - 1]
    earlier, final = trained(encoder, encoded)
    assert earlier.removeprefix("</think>") == CHAT[2]["content"] + END
    assert final == "Be kind.</think>" * thinking + "Any time." + END


def test_deepseek_trains_calls_and_not_results(deepseek):
    encoder = make_encoder(deepseek[0], chat_template_kwargs={"thinking": False})
    encoded = encode_row(encoder, {"messages": CALLS, "tools": TOOLS})
    prompt = served(*deepseek, CALLS[:-1], tools=TOOLS, thinking=False)
    assert encoded.input_ids[: len(prompt)].tolist() == prompt
    call, answer = trained(encoder, encoded)
    assert "Cork" in call and call.endswith(END) and "noon" not in call
    assert answer == "At noon." + END


OWN_CODE = """
from transformers import PreTrainedTokenizerFast


class Own(PreTrainedTokenizerFast):
    def apply_chat_template(self, messages, add_generation_prompt=False, **_):
        def plain(text):
            return [id for character in text for id in self.encode(character)]

        ids = []
        for turn in messages:
            text = f"{turn['role']}:{turn['content']}"
            ids += [self.bos_token_id, *plain(text), self.eos_token_id]
        return ids + [self.bos_token_id, *plain("assistant:")] * add_generation_prompt
"""


def test_an_encoder_in_the_models_own_code(tmp_path):
    from hsdump.common.options import ModelOptions
    from hsdump.prepare.chat.encoder import Encoder
    from hsdump.prepare.chat.options import TokenOptions

    save_byte_tokenizer(tmp_path)
    (tmp_path / "own.py").write_text(OWN_CODE)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    encoder = Encoder(ModelOptions(model=tmp_path, trust_remote_code=True), TokenOptions())
    encoded = encode_row(encoder, {"messages": CHAT})
    assert encoded.input_ids.tolist() == encoder.tokenizer.apply_chat_template(CHAT)
    assert trained(encoder, encoded) == [f"{turn['content']}</s>" for turn in CHAT[2::2]]


def test_any_other_model_still_needs_a_template(tmp_path):
    save_config(save_byte_tokenizer(tmp_path), "llama", "LlamaForCausalLM")
    with pytest.raises(UsageError, match="has no chat template"):
        encode_row(make_encoder(tmp_path), {"messages": CHAT})
