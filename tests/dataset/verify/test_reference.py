import shutil

import pytest
import torch

import hsdump
from hsdump.cli.main import main
from hsdump.dataset.states import StateReader
from hsdump.store.containers.safetensors import TensorFile
from hsdump.store.dump.folder import Dump
from support.dumps import ROWS, copy_dump, dump_rows, first_file, flip_bit, miswrite, shared_dump
from support.lora import make_adapter
from support.models import tiny_model


def faults(tmp_path, change, format="shards", **flags):
    """Verify a dump of layers 2, 4 and 5 that was written from `change` of the true states."""
    source = shared_dump(layers="0,1,2,3,4,5,6,7,8")
    root = miswrite(source, tmp_path / "dump", change, format=format, layers=(2, 4, 5))
    assert hsdump.verify(root).ok  # nothing but the reference can tell
    return hsdump.verify(root, reference=True, **flags).faults


def test_a_right_dump_passes_with_a_cosine_for_each_slot(capsys):
    root = shared_dump(layers="0,1,2,3,4,5,6,7,8")
    result = hsdump.verify(root, reference=True, sample=4)
    assert (result.faults, result.num_compared) == ([], 4)
    assert list(result.cosines) == [*"012345678", "pre", "post"]
    assert all(0.999 < result.worst_cosines[s] <= c + 1e-9 for s, c in result.cosines.items())
    assert main(["verify", str(root), "--reference", "--reference-dtype", "bf16"]) == 0
    assert "the last state after the norm" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gemma3_text", "gpt2", "qwen3_moe"])
def test_other_families_pass(family, tmp_path):
    dump_rows(tmp_path / "dump", ROWS[:3], model=tiny_model(family, dtype="float32"))
    result = hsdump.verify(tmp_path / "dump", reference=True)
    assert result.faults == [] and min(result.cosines.values()) > 0.99999


def test_a_neighbouring_layer_is_named(tmp_path):
    (fault,) = faults(tmp_path, lambda slots, _: {"4": slots["3"]})
    assert fault.startswith("slot 1 holds layer 3, not 4 (")


def test_swapped_layers_are_both_named(tmp_path):
    first, second = faults(tmp_path, lambda s, _: {"2": s["5"], "5": s["2"]}, "specforge")
    assert "slot 0 holds layer 5, not 2" in first and "slot 2 holds layer 2, not 5" in second


@pytest.mark.parametrize(
    ("format", "slot", "held", "words"),
    [
        ("modelopt", "post", "pre", "the last state is before the norm"),
        ("speculators", "pre", "post", "the last state is after the norm"),
        ("shards", "pre", "post", "the last state is after the norm"),
        ("shards", "pre", "7", "the last state holds layer 7"),
    ],
)
def test_a_wrong_last_state_is_named(format, slot, held, words, tmp_path):
    (fault,) = faults(tmp_path, lambda slots, _: {slot: slots[held]}, format)
    assert fault.startswith(words)


def test_a_norm_applied_twice_is_named(tmp_path):
    norm = StateReader(Dump(shared_dump())).norm()
    (fault,) = faults(tmp_path, lambda slots, _: {"post": norm.apply(slots["post"])}, "modelopt")
    assert "the final norm applied twice" in fault


def test_a_wrong_magnitude_is_named(tmp_path):
    (fault,) = faults(tmp_path, lambda slots, _: {"2": slots["2"] * 2})
    assert "slot 0 has the direction of layer 2, but 2 times its magnitude" in fault


def test_shifted_rows_are_named(tmp_path):
    (fault,) = faults(tmp_path, lambda slots, _: {"5": slots["5"].roll(-1, 0)})
    assert "slot 2 is shifted by a token: row t holds the state of token t + 1" in fault


def test_one_bad_conversation_is_not_lost_in_the_pool(tmp_path):
    def spoil(slots, conversation):
        states = slots["4"].clone()
        if conversation.id == "c6":
            states[15:17] = states[:2]
        return {"4": states}

    (fault,) = faults(tmp_path, spoil)
    assert fault.startswith("in 'c6' (") and "slot 1 does not match layer 4" in fault
    assert fault.endswith("first at token 15")


def test_noise_fails_until_the_threshold_is_lowered(tmp_path):
    def blur(slots, _):
        noise = torch.randn(slots["2"].shape, generator=torch.Generator().manual_seed(0))
        return {"2": slots["2"] * (1 + 0.05 * noise)}

    (fault,) = faults(tmp_path, blur)
    assert "slot 0 is near layer 2" in fault and "below 0.9995" in fault
    assert hsdump.verify(tmp_path / "dump", reference=True, min_cosine=0.998).ok


@pytest.mark.parametrize(("excess", "passes"), [(1, True), (2, False)])
def test_a_model_is_allowed_its_own_rounding_and_no_more(tmp_path, excess, passes):
    from transformers import AutoModel

    model = tiny_model(initializer_range=0.14)  # weights so large that rounding grows with depth
    in_bf16 = AutoModel.from_pretrained(model, dtype=torch.bfloat16)

    def as_a_bf16_engine(slots, conversation):
        ids = torch.from_numpy(conversation.input_ids)[None].long()
        with torch.inference_mode():
            rounded = in_bf16(ids, output_hidden_states=True).hidden_states[7][0]
        return {"7": torch.lerp(slots["7"].float(), rounded.float(), excess)}

    dump_rows(tmp_path / "exact", ROWS, model=model, layers="7")
    root = miswrite(tmp_path / "exact", tmp_path / "dump", as_a_bf16_engine)
    result = hsdump.verify(root, reference=True)
    assert result.cosines["7"] < 0.9995 and result.rounding_cosines["7"] < 0.9995
    assert result.ok == passes
    assert not hsdump.verify(root, reference=True, min_cosine=0.9995).ok


@pytest.mark.parametrize("dtype", ["fp8", "int4"])
def test_a_lossy_codec_and_its_exports_get_their_own_threshold(dtype, tmp_path):
    root = shared_dump(dtype=dtype)
    assert main(["export", str(root), "--format", "modelopt", "--output-dir", str(tmp_path)]) == 0
    for folder in (root, tmp_path):
        assert hsdump.verify(folder, reference=True).faults == []
        assert not hsdump.verify(folder, reference=True, min_cosine=0.9998).ok


def test_the_model_can_be_named_when_it_has_moved(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    dump_rows(tmp_path / "dump", ROWS[:2], model=model)
    shutil.rmtree(model)
    with pytest.raises(hsdump.UsageError, match="Check --model"):
        hsdump.verify(tmp_path / "dump", reference=True)
    assert hsdump.verify(tmp_path / "dump", reference=True, model=tiny_model()).ok


def test_another_model_fails(capsys):
    result = hsdump.verify(shared_dump(), reference=True, sample=2, model=tiny_model(seed=1))
    assert len(result.faults) == 4 and all("does not match" in f for f in result.faults)
    assert "not those that made this dump" in capsys.readouterr().err
    narrow = tiny_model(hidden_size=64)
    (fault,) = hsdump.verify(shared_dump(), reference=True, model=narrow).faults
    assert "width 128, and the model of 64" in fault


def test_the_recorded_adapter_is_applied(tmp_path):
    adapter, other = (make_adapter(tiny_model(), tmp_path / str(n), seed=n) for n in (0, 1))
    dump_rows(tmp_path / "dump", ROWS[:2], lora=f"tuned={adapter}")
    assert hsdump.verify(tmp_path / "dump", reference=True).faults == []
    assert not hsdump.verify(tmp_path / "dump", reference=True, lora_path=other).ok


def test_sample_only_checks_the_bytes_of_the_sample_alone(tmp_path):
    root = copy_dump(tmp_path)
    path = first_file(root)
    flip_bit(path, TensorFile(path).entry("states").stop - 2)  # the lowest bit of a value
    assert hsdump.verify(root, reference=True, sample_only=True, sample=1).ok
    for options in ({"sample": 1}, {"sample_only": True, "sample": len(ROWS)}):
        (fault,) = hsdump.verify(root, reference=True, **options).faults
        assert "checksum" in fault
