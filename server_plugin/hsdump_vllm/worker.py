"""The plugin's entry point, `--worker-cls`: vLLM's own worker, which also captures each step."""

import os
from functools import partial
from typing import Any

import torch
import vllm
from vllm.logger import init_logger
from vllm.platforms import current_platform

from hsdump.common.dtypes import element_name
from hsdump.common.options import ModelOptions
from hsdump.common.weights import learn_hashes, weights_revision
from hsdump.engines.trial import TRIAL_ARG
from hsdump.engines.vllm.channel import Channel, ServerInfo, new_key
from hsdump.engines.vllm.plugin_setup import ENV_NAME, PluginSetup
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.writer.packing import PEAK_BYTES
from hsdump_vllm import support
from hsdump_vllm.attempts import Attempts
from hsdump_vllm.families import capture_layers
from hsdump_vllm.modelopt_protocol import ModelOptProtocol
from hsdump_vllm.pipeline import RELAY_KEY, PipelineStage
from hsdump_vllm.ring import Ring
from hsdump_vllm.runners import RunnerAdapter
from hsdump_vllm.tap import Tap, name_states
from hsdump_vllm.trials import Trials, head_alone

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
elif current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker
else:
    raise support.UnsupportedError(
        f"hsdump cannot capture on {current_platform.device_name}: {support.USE_TRANSFORMERS}"
    )

logger = init_logger("vllm.hsdump")


class CaptureWorker(PlatformWorker):
    _tap: Tap | None = None
    _trials: Trials | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        setup = self._setup = self._read_setup()
        self._adapter = RunnerAdapter(self.model_runner)
        support.check_version(vllm.__version__, self._adapter.missing_names())
        support.check_config(self.vllm_config, setup)
        last = {self.model_config.hf_text_config.num_hidden_layers} if setup.final_state else set()
        self._layers = tuple(sorted({*setup.layers, *last}))
        with self._adapter.loading(self._set_up_model, self._set_up_runner):
            super().load_model(*args, **kwargs)
        if self.rank >= setup.topology.writer:  # earlier stages only pass their layers on
            self._set_up_capture()

    def _set_up_model(self, model: Any) -> None:
        if self._setup.topology.stages == 1:
            self._captured = capture_layers(model, self._layers)
            return
        config = self.model_config
        shape = config.hf_text_config.num_hidden_layers, config.get_hidden_size()
        self._stage = PipelineStage(model, self._layers, *shape)
        self._captured = self._stage.captured

    def _set_up_runner(self) -> None:
        topology = self._setup.topology
        if self._setup.skip_blocks:
            self._captured.skip_blocks_after(self._layers[-1])
        if self.rank >= topology.tensor:
            self._adapter.expect_tensor(RELAY_KEY, self._stage.received_width)
        if self.rank >= topology.writer:
            self._adapter.enable_aux_outputs(len(self._layers) + self._captured.num_witnesses)

    def _set_up_capture(self) -> None:
        setup, layers, model = self._setup, self._layers, self._adapter.model()
        learn_hashes(setup.weight_hashes)
        info = self._describe(setup)
        # Tensor parallelism replicates the states, and its first rank writes them.
        channel = Channel(setup.channel) if self.rank == setup.topology.writer else None
        head = partial(head_alone, model) if setup.final_state else None
        self._trials = Trials(partial(name_states, layers, info), head, channel, logger)
        if not channel:
            return
        num_slots = len(setup.layers) + setup.final_state
        row_bytes = num_slots * (info.hidden_size * self.model_config.dtype.itemsize + PEAK_BYTES)
        ring = Ring(self.device, info.step_tokens * row_bytes, setup.host_buffer)
        self._adapter.count_memory(ring.device_bytes)
        attempts = Attempts(channel, info, self._captured.decoder, logger)
        modelopt = None
        if setup.legacy_meta_file:
            modelopt = ModelOptProtocol(setup.legacy_meta_file, info, logger)
        self._tap = Tap(layers, info, ring, attempts, modelopt)
        logger.info("hsdump captures layers %s; its channel is %s", layers, setup.channel)

    def execute_model(self, scheduler_output: Any) -> Any:
        output = super().execute_model(scheduler_output)
        if self._trials and (self._tap or self._has_trials(self._trials, scheduler_output)):
            # vLLM's warm-up comes through here too, so internals that no longer fit stop the start.
            try:
                step = self._adapter.step(scheduler_output)
            except AttributeError as error:
                support.check_version(vllm.__version__, [error.name or str(error)])
                raise
            with torch.inference_mode():
                step = self._captured.mend(step)
                if self._tap:
                    self._tap.capture(step)
                self._trials.observe(step)
        return output

    def _has_trials(self, trials: Trials, scheduled: Any) -> bool:
        """Whether a test prompt is running. Ranks that write nothing skip all other steps."""
        new = self._adapter.new_extra_args(scheduled)
        return bool(trials.open) or any(TRIAL_ARG in arguments for arguments in new)

    def _read_setup(self) -> PluginSetup:
        text = os.getenv(ENV_NAME)
        setup = PluginSetup.model_validate_json(text) if text else None
        if not setup or self.vllm_config.additional_config.get("hsdump") != setup.graph_key():
            raise support.UnsupportedError(
                "hsdump's plugin is not set up: start the server with `hsdump serve`"
            )
        return setup

    def _describe(self, setup: PluginSetup) -> ServerInfo:
        model = self.model_config
        revision = weights_revision(model.model, model.revision)
        source = ModelOptions(model=model.model, revision=model.revision)
        return ServerInfo(
            instance=new_key(),
            model=os.path.abspath(model.model) if os.path.isdir(model.model) else model.model,
            revision=revision,
            num_layers=model.hf_text_config.num_hidden_layers,
            hidden_size=model.get_hidden_size(),
            layers=setup.layers,
            final_state=setup.final_state,
            skips_blocks=setup.skip_blocks,
            dtype=element_name(model.dtype),
            max_model_len=model.max_model_len,
            step_tokens=self.scheduler_config.max_num_batched_tokens,
            rank=self.parallel_config.data_parallel_index,
            num_ranks=setup.topology.data,
            num_stages=setup.topology.stages,
            on_gpu=not current_platform.is_cpu(),
            is_quantized=support.is_quantized(self.vllm_config),
            images=setup.images and ImageSetup.of(source, setup.images.kwargs),
            record=EngineRecord(
                engine=f"vLLM {vllm.__version__}, {self._adapter.name}",
                revision=revision,
                overrides=support.overrides(self.vllm_config),
                conditions=support.conditions(self.vllm_config),
            ),
        )
