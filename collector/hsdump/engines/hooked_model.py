"""A Transformers model with hooks that keep only the wanted states."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from hsdump.common import long_rope
from hsdump.common.dtypes import element_name
from hsdump.common.errors import UsageError, first_line
from hsdump.common.options import ModelOptions
from hsdump.engines.proofs import TOP_TOKENS
from hsdump.engines.trial import KEPT_TOKENS, Trial
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.states.layout import POST, PRE
from hsdump.store.states.norm import FinalNorm, NormFit, final_norm_modules, fit_norm, try_own_norm


class _EarlyExitError(Exception):
    """Ends a forward pass once the last wanted layer is captured."""


class HookedModel:
    def __init__(
        self,
        source: ModelOptions,
        adapter: str | None,
        settings: DumpSettings,
        device: str,
        with_vision: bool,
    ) -> None:
        self.device, self._settings = device, settings
        model = self._with_head = _load(source, adapter, device, with_vision, settings.max_seq_len)
        # For some classes `base_model` is the whole model, LM head included.
        self._backbone = model.model if model.base_model is model else model.base_model
        self.dtype = element_name(model.dtype)
        self.is_quantized = hasattr(model.config, "quantization_config")
        text_config = model.config.get_text_config()
        self.max_tokens = getattr(text_config, "max_position_embeddings", 0) or sys.maxsize
        original = long_rope.original_length(model.config)
        self.conditions = long_rope.condition(original, settings.max_seq_len + 1)
        self.norm_fit: NormFit | None = None
        self._states: dict[str, torch.Tensor] = {}
        self._decoder, blocks = _find_blocks(self._backbone, settings.num_layers)
        for layer in settings.layers:
            if layer < len(blocks):  # layer k is the input of block k
                hook = partial(self._keep, str(layer))
                blocks[layer].register_forward_pre_hook(hook, with_kwargs=True)
        for norm in final_norm_modules(self._decoder):  # if there are several, the last call wins
            norm.register_forward_pre_hook(partial(self._keep, PRE), with_kwargs=True)

    def forward(
        self, batch: Sequence[np.ndarray], **image_inputs: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Return each slot's states [B, T, H]. Right padding needs no mask in a causal model."""
        ids = torch.zeros(len(batch), max(map(len, batch)), dtype=torch.long)
        for row, tokens in zip(ids, batch, strict=True):
            row[: len(tokens)] = torch.from_numpy(tokens)
            row[len(tokens) :] = int(tokens[-1])
        states = self._states = {}
        try:
            with torch.inference_mode():
                inputs = image_inputs | {"input_ids": ids}
                inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
                states[POST] = self._backbone(**inputs, use_cache=False)[0]
        except _EarlyExitError:
            return states
        finally:
            self._states = {}
        if PRE not in states:
            raise UsageError(f"found no final norm in {self._settings.model}: use --engine vllm")
        return states | {str(self._settings.num_layers): states[PRE]}

    def fit_norm(self, tokens: Sequence[int]) -> FinalNorm | None:
        """Run a prompt, and return the formula that reproduces the final norm, if one does."""
        try:
            states = self.forward([np.array(tokens)])
        except UsageError:
            raise
        except Exception as error:  # a model's code can raise anything
            raise UsageError(
                f"Transformers cannot run {self._settings.model}: {first_line(error)}. "
                "Check its config.json, or use --engine vllm"
            ) from None
        if not self._settings.final_state:
            return None
        seen = self._decoder, states[PRE][0], states[POST][0]
        norm = fit_norm(*seen)
        if not norm:
            self.norm_fit = try_own_norm(*seen)
        return norm

    def trials(self, prompts: Sequence[list[int]]) -> list[Trial]:
        """Run test prompts as one batch. A single prompt's trial also gets the head's logits."""
        states = self.forward([np.array(prompt) for prompt in prompts])
        trials = []
        for row in range(len(prompts)):
            kept = {
                slot: s[row, :KEPT_TOKENS].float().numpy(force=True) for slot, s in states.items()
            }
            trials.append(Trial(kept, None, len(prompts) * max(map(len, prompts))))
        if self._settings.final_state and len(prompts) == 1:
            self._add_head(trials[0], prompts[0], states[POST][0, -1])
        return trials

    def drop_head(self) -> None:
        """Free the LM head, which only the proofs need."""
        self._with_head = None

    @torch.inference_mode()
    def _add_head(self, trial: Trial, prompt: list[int], last_state: torch.Tensor) -> None:
        """Record the model's own log-probabilities, and its head's logits for `last_state`."""

        def logits(tokens: list[int]) -> torch.Tensor:
            ids = torch.tensor([tokens], device=self.device)
            return self._with_head(input_ids=ids, use_cache=False).logits[0, -1].float().cpu()

        top = logits(prompt).nan_to_num(-torch.inf).log_softmax(0).topk(TOP_TOKENS)
        trial.served = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        head = self._with_head.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: last_state.expand_as(args[0])):
            trial.logits = logits(prompt[:1]).numpy()

    def _keep(self, slot: str, _: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._states[slot] = (args[0] if args else kwargs["hidden_states"]).clone()
        if not self._settings.final_state and slot == str(self._settings.layers[-1]):
            raise _EarlyExitError


def _load(
    options: ModelOptions, adapter: str | None, device: str, with_vision: bool, max_seq_len: int
) -> Any:
    import transformers
    from transformers.utils import logging

    logging.disable_progress_bar()
    if device != "cpu":
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a new plan for every length
    try:
        source = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(options.model, **source)
        kind = type(config)
        if long_rope.original_length(config):
            source["config"] = long_rope.as_served(config, max_seq_len)
        loader = transformers.AutoModelForCausalLM
        needs_full_model = with_vision or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if needs_full_model and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            loader = transformers.AutoModelForImageTextToText
        model, report = loader.from_pretrained(
            options.model,
            **source,
            # Most CPUs are far slower in 16 bits.
            dtype=torch.float32 if device == "cpu" else "auto",
            output_loading_info=True,
        )
        missing = sorted(name for name in report["missing_keys"] if "lm_head" not in name)
        if missing:
            raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}")
        if adapter:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, adapter).get_base_model()
        return model.to(device).eval()
    except ImportError as error:
        remedy = "install hsdump[lora]" if error.name == "peft" else "install what it names"
        raise UsageError(f"cannot load {options.model}: {error}; {remedy}") from None
    except Exception as error:  # loaders raise many kinds
        cause = first_line(error)
        raise UsageError(f"cannot load the weights of {options.model}: {cause}") from None


def _find_blocks(model: torch.nn.Module, depth: int) -> tuple[torch.nn.Module, torch.nn.ModuleList]:
    """Return the decoder and its list of `depth` blocks."""
    for parent in getattr(model, "language_model", model).modules():
        for child in parent.children():
            if isinstance(child, torch.nn.ModuleList) and len(child) == depth:
                return parent, child
    raise UsageError(
        f"found no list of {depth} blocks in {type(model).__name__}: use --engine vllm"
    )
