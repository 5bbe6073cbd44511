"""Makes a model return its layers, and corrects the model families that return wrong states.

The models in `vllm.models` call GPU kernels directly and are not compiled, so hooks on them
run while a CUDA graph is captured. What a hook keeps must leave as an output of the decoder, since
only those are filled again when the graph is replayed.
"""

import types
from dataclasses import dataclass, replace
from typing import Any

import torch

from hsdump.store.states.norm import final_norm_modules
from hsdump_vllm.runners import Step
from hsdump_vllm.support import USE_TRANSFORMERS, UnsupportedError

_UNCOMPILED = "vllm.models."
_UNREDUCED = "vllm.models.deepseek_v32.nvidia."  # also GLM-5
_MIXED_STREAMS = "vllm.models.deepseek_v4"  # and V4.1
_PLAIN_BLOCKS = "vllm.model_executor.models.deepseek_v2"  # also V3 and Kimi-K2
_TRANSFORMERS_BACKEND = "vllm.model_executor.models.transformers."
_NORM_IN_HEAD = "vllm.models.kimi_k3."  # also Kimi-Linear


@dataclass
class CapturedModel:
    decoder: Any  # holds the blocks and the final norm
    returns_pre: bool = False  # the final norm's input is returned after the layers
    late_norm_owner: Any = None  # a model that may apply the norm only in `compute_logits`
    num_witnesses: int = 0  # returned after the layers; see pipeline.py
    holder: Any = None  # the module that runs the blocks and returns the layers

    def skip_blocks_after(self, layer: int) -> None:
        """Do not run the blocks after this layer. Call it once the weights are loaded."""
        end, family = max(layer, 1), type(self.holder).__module__
        if _uses_transformers(self.holder):  # it runs every block of its list
            for blocks in self.decoder.children():
                depth = self.holder.text_config.num_hidden_layers
                if isinstance(blocks, torch.nn.ModuleList) and len(blocks) == depth:
                    del blocks[end:]
        # In uncompiled models `end_layer` also sets where the streams are last mixed.
        elif hasattr(self.holder, "end_layer") and not family.startswith(_UNCOMPILED):
            self.holder.end_layer = end

    def mend(self, step: Step) -> Step:
        """Return the step with the final norm's true input and output as `pre` and `post`."""
        if step.post is None:
            return step
        if self.num_witnesses:
            count = self.num_witnesses
            return replace(step, aux=step.aux[:-count], witnesses=step.aux[-count:])
        if self.returns_pre and step.aux:
            return replace(step, aux=step.aux[:-1], pre=step.aux[-1])
        if self.late_norm_owner and getattr(self.late_norm_owner, "needs_norm_in_logits", True):
            return replace(step, pre=step.post, post=self.decoder.norm(step.post))
        return step


def require_layers_exposed(model: Any) -> None:
    if not hasattr(model, "set_aux_hidden_state_layers"):
        raise UnsupportedError(
            f"vLLM's {type(model).__name__} does not expose its layers: add "
            f"`-- --model-impl transformers`, or {USE_TRANSFORMERS}"
        )


def capture_layers(model: Any, layers: tuple[int, ...]) -> CapturedModel:
    """Set the model up to return these layers, or raise UnsupportedError."""
    name = type(model).__name__
    require_layers_exposed(model)
    model.set_aux_hidden_state_layers(layers)
    holders = [m for m in model.modules() if getattr(m, "aux_hidden_state_layers", None) == layers]
    # The Transformers backend has the outer model record the layers, but only the inner one can.
    is_recorded = not holders and hasattr(model, "_output_aux_hidden_states_kwargs")
    if is_recorded and model.model.get_decoder() is not model.model:
        raise UnsupportedError(
            "this vLLM's Transformers backend returns no layers of a multimodal model: "
            + USE_TRANSFORMERS
        )
    holder: Any = holders[-1] if holders else model
    captured, family = CapturedModel(_decoder(holder), holder=holder), type(holder).__module__
    if family.startswith(_UNREDUCED):
        _return_reduced_layers(holder, layers)
    elif 0 in layers:
        lacks_embeddings = name.startswith("Deepseek") or family.startswith(
            (_MIXED_STREAMS, _NORM_IN_HEAD)
        )
        if lacks_embeddings or not hasattr(holder, "_maybe_add_hidden_state"):
            raise UnsupportedError(
                f"vLLM's {name} has no layer 0: leave it out, or {USE_TRANSFORMERS}"
            )
        holder._maybe_add_hidden_state = types.MethodType(add_copy, holder)
    if family.startswith(_MIXED_STREAMS):
        _return_norm_input(holder)
        captured.returns_pre = True
    if family.startswith(_NORM_IN_HEAD):
        captured.late_norm_owner = next(m for m in model.modules() if holder in m.children())
    return captured


def has_plain_blocks(model: Any, decoder: Any) -> bool:
    """Whether a layer is known to be just a block's output, in a model that does not report it."""
    if _uses_transformers(model):
        return model.model.get_decoder() is model.model  # images can be added between blocks
    return type(decoder).forward.__module__.startswith((_PLAIN_BLOCKS, _UNREDUCED))


def has_partial_blocks(decoder: Any) -> bool:
    """Whether its blocks leave the MLP's all-reduce to the next norm."""
    is_unreduced = type(decoder).__module__.startswith(_UNREDUCED)
    return is_unreduced or getattr(decoder, "mlp_output_is_partial", False)  # Qwen3.5


def _uses_transformers(model: Any) -> bool:
    return any(kind.__module__.startswith(_TRANSFORMERS_BACKEND) for kind in type(model).__mro__)


def _decoder(holder: Any) -> torch.nn.Module:
    """Return the module with the final norm. In the Transformers backend, `holder` wraps it."""
    if final_norm_modules(holder):
        return holder
    inner = getattr(holder, "model", holder)
    return getattr(inner, "language_model", inner)


def add_copy(self: Any, found: Any, layer: int, hidden: torch.Tensor, residual: Any) -> Any:
    # Before 0.35 vLLM keeps the embeddings themselves, and the first block then overwrites them.
    hidden = hidden.clone() if residual is None else hidden
    return type(self)._maybe_add_hidden_state(self, found, layer, hidden, residual)


def _return_reduced_layers(decoder: Any, layers: tuple[int, ...]) -> None:
    """Capture DeepSeek V3.2's layers with hooks that do the all-reduce.

    Its blocks leave the MLP's all-reduce to the next norm, and it does not return its last layer.
    """
    kept: list[torch.Tensor] = []

    def keep_input(_: Any, args: Any) -> None:
        kept.append(_all_rows(args[1].clone(), len(args[0]), decoder.use_sequence_parallel))

    def keep_output(_: Any, args: Any, output: Any) -> None:
        (hidden, residual), num_rows = output, len(args[0])
        if decoder.use_sequence_parallel or len(hidden) < num_rows:
            kept.append(_all_rows(hidden + residual, num_rows, is_split=True))
        else:
            kept.append(sum_over_ranks(hidden.clone()) + residual)

    def return_kept(_: Any, args: Any, post: torch.Tensor) -> Any:
        return post, [kept.pop(0) for _ in layers]

    decoder.aux_hidden_state_layers = ()
    for layer in layers:
        if layer:
            decoder.layers[layer - 1].register_forward_hook(keep_output)
        else:
            decoder.layers[0].register_forward_pre_hook(keep_input)
    decoder.register_forward_hook(return_kept)


def _return_norm_input(decoder: Any) -> None:
    """Make DeepSeek V4 return its final norm's input too.

    That input is a weighted mix of several residual streams, while its layers are their mean.
    """
    kept: list[torch.Tensor] = []

    def return_kept(_: Any, args: Any, output: Any) -> Any:
        post, aux = output
        pre = _all_rows(kept.pop(), len(post), is_split=False)
        kept.clear()
        return post, [*aux, pre]

    decoder.norm.register_forward_pre_hook(lambda _, args: kept.append(args[0].clone()))
    decoder.register_forward_hook(return_kept)


def _all_rows(states: torch.Tensor, num_rows: int, is_split: bool) -> torch.Tensor:
    """Gather a step's rows, if sequence parallelism has split them over the ranks."""
    return join_ranks(states)[:num_rows] if is_split or len(states) < num_rows else states


def sum_over_ranks(states: torch.Tensor) -> torch.Tensor:
    from vllm.distributed import tensor_model_parallel_all_reduce

    return tensor_model_parallel_all_reduce(states)


def join_ranks(states: torch.Tensor) -> torch.Tensor:
    from vllm.distributed import tensor_model_parallel_all_gather

    return tensor_model_parallel_all_gather(states, 0)
