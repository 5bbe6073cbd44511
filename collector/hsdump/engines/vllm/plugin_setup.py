"""The plugin's settings, and the vLLM flags that they need. They travel in an env variable."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel, model_validator

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import ModelFacts
from hsdump.engines.vllm.command import cpu_build, require_capturable, vllm_release
from hsdump.engines.vllm.flags import flag_object, flag_value
from hsdump.engines.vllm.topology import Topology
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
    legacy_meta_file: Path | None = None  # turns on ModelOpt's protocol
    topology: Topology = Topology()
    images: ImageSetup | None = None
    weight_hashes: dict[str, str] = {}  # so that the plugin does not hash the weights again

    @model_validator(mode="after")
    def _a_pipeline_runs_every_block(self) -> Self:
        self.skip_blocks &= self.topology.stages == 1
        return self

    def graph_key(self) -> dict[str, object]:
        """The settings that change the compiled graph, for the key of vLLM's compile cache."""
        return self.model_dump(mode="json", include={"layers", "final_state", "skip_blocks"})

    def environment(self) -> dict[str, str]:
        return {ENV_NAME: self.model_dump_json()}

    def default_flags(self) -> list[str]:
        """Return flags for speed, which the user's own flags may override."""
        if cpu_build():
            return []
        return ["--max-num-batched-tokens", str(GPU_STEP_TOKENS), "--max-num-seqs", "256"]

    def required_flags(self, user_args: Sequence[str], facts: ModelFacts) -> list[str]:
        """Return the flags that capture needs. They must follow the user's, to override them."""
        require_capturable(user_args)
        if self.legacy_meta_file and self.topology.data > 1:
            raise UsageError("--legacy-meta-file needs one rank: leave out --data-parallel-size")
        config = flag_object(user_args, "--additional-config") | {"hsdump": self.graph_key()}
        flags = ["--worker-cls", WORKER_CLASS, "--additional-config", json.dumps(config)]
        if facts.architecture.startswith("DeepseekV41"):  # else late layers see only a last window
            flags.append("--no-swa-bounded-replay")
        if self.images:
            flags += _flags_for_images(self.images, user_args)
        if self.skip_blocks:  # without its last blocks the model writes nonsense
            flags += ["--override-generation-config", '{"max_new_tokens": 1}']
        if self.legacy_meta_file:  # ModelOpt's requests carry no salt; a cached token has no states
            flags.append("--no-enable-prefix-caching")
        return flags


def _flags_for_images(images: ImageSetup, user_args: Sequence[str]) -> list[str]:
    release = vllm_release()
    if release and release < OLDEST_FOR_IMAGES:
        raise UsageError("images need vLLM 0.32 or later: upgrade it, or use --engine transformers")
    if flag_value(user_args, "--language-model-only") is not None:
        raise UsageError("leave out vLLM's --language-model-only: there are images to dump")
    if flag_value(user_args, "--media-io-kwargs") is not None:
        raise UsageError("leave out vLLM's --media-io-kwargs: the plan was made without them")
    if flag_object(user_args, "--mm-processor-kwargs") not in ({}, images.kwargs):
        raise UsageError("give --mm-processor-kwargs before --: the plan's tokens depend on them")
    # --enable-scale-out opens the only route that takes token ids together with images.
    return ["--enable-scale-out", "--mm-processor-kwargs", json.dumps(images.kwargs)]
