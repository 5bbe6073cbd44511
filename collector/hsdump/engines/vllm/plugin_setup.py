"""How a server's plugin is told what to capture: written by the launcher, read by the plugin."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import ModelFacts
from hsdump.engines.vllm.vllm_command import cpu_build, require_capturable, vllm_release
from hsdump.engines.vllm.vllm_flags import flag_value
from hsdump.store.dump.image_setup import ImageSetup

ENV_NAME = "HSDUMP_PLUGIN"
WORKER_CLASS = "hsdump_vllm.worker.CaptureWorker"
GPU_STEP_TOKENS = 16384
OLDEST_FOR_IMAGES = 0, 32


class PluginSetup(BaseModel):
    layers: tuple[int, ...]
    final_state: bool
    skip_blocks: bool  # do not run the blocks after the last captured one
    channel: Path
    host_buffer: int
    legacy_meta_file: Path | None = None
    num_ranks: int = 1  # of data parallelism, which a dense model's workers are not told
    images: ImageSetup | None = None

    def graph_key(self) -> dict[str, object]:
        """What changes the compiled graph. vLLM's compile cache hashes `additional_config`."""
        return self.model_dump(mode="json", include={"layers", "final_state", "skip_blocks"})

    def environment(self) -> dict[str, str]:
        return {ENV_NAME: self.model_dump_json()}

    def default_flags(self) -> list[str]:
        """Fast settings, which the user's own flags may override."""
        if cpu_build():
            return []
        return ["--max-num-batched-tokens", str(GPU_STEP_TOKENS), "--max-num-seqs", "256"]

    def required_flags(self, user_args: Sequence[str], facts: ModelFacts) -> list[str]:
        """These go last."""
        require_capturable(user_args)
        if self.legacy_meta_file and self.num_ranks > 1:
            raise UsageError("--legacy-meta-file needs one rank: leave out --data-parallel-size")
        try:
            config = dict(json.loads(flag_value(user_args, "--additional-config") or "{}"))
        except (ValueError, TypeError):
            raise UsageError("--additional-config must be one JSON object") from None
        config["hsdump"] = self.graph_key()
        flags = ["--worker-cls", WORKER_CLASS, "--additional-config", json.dumps(config)]
        if facts.architecture.startswith("DeepseekV41"):  # else late layers see only a last window
            flags.append("--no-swa-bounded-replay")
        if self.images:
            flags += _flags_for_images(self.images, user_args)
        if self.skip_blocks:  # without its last blocks the model writes nonsense
            flags += ["--override-generation-config", '{"max_new_tokens": 1}']
        # ModelOpt's requests carry no salt, and a cached token has no states.
        return [*flags, "--no-enable-prefix-caching"] if self.legacy_meta_file else flags


def _flags_for_images(images: ImageSetup, user_args: Sequence[str]) -> list[str]:
    if (release := vllm_release()) and release < OLDEST_FOR_IMAGES:
        raise UsageError("images need vLLM 0.32 or later: upgrade it, or use --engine transformers")
    if flag_value(user_args, "--language-model-only") is not None:
        raise UsageError("leave out vLLM's --language-model-only: there are images to dump")
    if flag_value(user_args, "--media-io-kwargs") is not None:
        raise UsageError(
            "leave out vLLM's --media-io-kwargs: the plan has decoded the images without"
        )
    try:
        agrees = json.loads(flag_value(user_args, "--mm-processor-kwargs") or "{}") in (
            {},
            images.kwargs,
        )
    except ValueError:
        agrees = False
    if not agrees:
        raise UsageError("give --mm-processor-kwargs before --: the plan's tokens depend on them")
    # That opens the one route which takes token ids together with images.
    return ["--enable-scale-out", "--mm-processor-kwargs", json.dumps(images.kwargs)]
