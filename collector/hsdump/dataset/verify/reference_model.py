"""The states that Transformers computes. On purpose this shares no code with the engines."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hsdump.common import long_rope
from hsdump.common.dtypes import ELEMENTS
from hsdump.common.errors import HsdumpError, UsageError, first_line
from hsdump.common.model_facts import model_load_error
from hsdump.dataset.verify.options import VerifyOptions
from hsdump.store.states.layout import POST, PRE

TWICE = "twice"  # the final norm applied to its own output
_TOO_BIG = "lower --reference-dtype to bf16, or pass --device cpu"


class ReferenceModel:
    def __init__(self, options: VerifyOptions, max_seq_len: int | None) -> None:
        """The caller has filled the dump's model, revision and adapter into `options`."""
        model = _load(options, max_seq_len)
        text = model.config.get_text_config()
        self.num_layers: int = text.num_hidden_layers
        self.hidden_size: int = text.hidden_size
        embeddings = model.get_input_embeddings().weight
        self.vocab_size, self._device = len(embeddings), embeddings.device
        self._body = model.base_model  # without the LM head, whose logits nothing here needs
        self._last_norm: tuple[torch.nn.Module, torch.Tensor] | None = None
        for module in _norms_outside_blocks(self._body):
            module.register_forward_pre_hook(self._remember)

    @torch.inference_mode()
    def states(
        self,
        input_ids: torch.Tensor,
        rows: np.ndarray | None = None,
        /,
        **image_inputs: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        """Compute each slot [T, H]: layers 0 to L - 1, PRE (layer L), POST and TWICE.

        With `rows`, return only the states of those tokens.
        """
        ids, self._last_norm = input_ids.long()[None].to(self._device), None
        try:
            more = {name: tensor.to(self._device) for name, tensor in image_inputs.items()}
            with self._block_inputs(has_images=bool(more)) as entering:
                output = self._body(
                    input_ids=ids, **more, output_hidden_states=True, use_cache=False
                )
        except torch.OutOfMemoryError:
            raise HsdumpError(
                f"no memory to recompute {ids.numel()} tokens: check a view of shorter "
                f"conversations (`hsdump select --max-seq-len`), {_TOO_BIG}"
            ) from None
        if len(output.hidden_states) != self.num_layers + 1:
            raise UsageError("--reference cannot tell this model's layers apart in Transformers")
        # In Transformers 4, Gemma 3's `base_model` is the whole model, whose output lacks the name.
        post = output.get("last_hidden_state", output.hidden_states[-1])
        norm, pre = self._last_norm or (torch.nn.Identity(), post)
        states = {str(k): state for k, state in enumerate(output.hidden_states[:-1])}
        states |= entering | {PRE: pre, POST: post}
        if pre.shape == post.shape:
            states[TWICE] = norm(post)
        kept = slice(None) if rows is None else torch.from_numpy(rows)
        return {slot: state.reshape(ids.numel(), -1)[kept] for slot, state in states.items()}

    @contextlib.contextmanager
    def _block_inputs(self, *, has_images: bool) -> Iterator[dict[str, torch.Tensor]]:
        """Capture the blocks' inputs. `hidden_states` lacks the images that Qwen3-VL adds."""
        found: dict[str, torch.Tensor] = {}

        def keep(layer: int, _: torch.nn.Module, args: Any, kwargs: Any) -> None:
            found[str(layer)] = (args[0] if args else kwargs["hidden_states"]).clone()

        with contextlib.ExitStack() as hooks:
            blocks = getattr(self._body.get_decoder(), "layers", ()) if has_images else ()
            for layer, block in enumerate(blocks):
                hook = functools.partial(keep, layer)
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            yield found

    def _remember(self, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        self._last_norm = module, inputs[0]  # the one that runs last is the final norm


def _norms_outside_blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        if "norm" in type(child).__name__.lower():
            yield child
        elif not isinstance(child, torch.nn.ModuleList):
            yield from _norms_outside_blocks(child)


def _load(options: VerifyOptions, max_seq_len: int | None) -> Any:
    import transformers

    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    source = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    # accelerate loads straight to the GPUs, and spreads a model that one of them cannot hold.
    spread = options.device is None and device == "cuda" and importlib.util.find_spec("accelerate")
    try:
        config = transformers.AutoConfig.from_pretrained(options.model, **source)
        if max_seq_len and long_rope.original_length(config):
            source["config"] = long_rope.as_served(config, max_seq_len)
        loader = transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            loader = transformers.AutoModelForImageTextToText
        model = loader.from_pretrained(
            options.model,
            dtype=ELEMENTS[options.reference_dtype].dtype,
            device_map="auto" if spread else None,
            **source,
        )
        if options.lora_path:
            _add_adapter(model, options.lora_path)
        return (model if spread else model.to(device)).eval()
    except torch.OutOfMemoryError:
        raise HsdumpError(f"{options.model} does not fit on {device}: {_TOO_BIG}") from None
    except HsdumpError:
        raise
    except Exception as error:  # the hub client and the model classes raise many kinds
        raise model_load_error(options.model, error, "Check --model and --device") from None


def _add_adapter(model: Any, path: str) -> None:
    try:
        from peft import PeftModel
    except ImportError:
        raise UsageError("an adapter needs PEFT: pip install 'hsdump[lora]'") from None
    try:
        PeftModel.from_pretrained(model, path)  # puts the adapter into the model's own modules
    except Exception as error:  # PEFT raises many kinds
        cause = first_line(error)
        raise UsageError(f"cannot load the adapter {path!r}: {cause}. Pass --lora-path") from None
