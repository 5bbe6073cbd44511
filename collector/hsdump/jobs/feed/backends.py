"""Where a feed's states come from: a model's engines, or a dump."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from hsdump.common.errors import UsageError
from hsdump.common.layers import resolve_layers
from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import given_values, split
from hsdump.dataset.dump_source import DumpSource
from hsdump.dataset.states import readable_slots, require_layers
from hsdump.engines.base import Engine
from hsdump.engines.options import EngineSettings
from hsdump.engines.selection import check_vllm_flags, make_engines, own_servers, uses_vllm
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.command import warn_of_unused
from hsdump.engines.vllm.owned import open_servers
from hsdump.jobs.feed.dump_engine import DumpEngine
from hsdump.jobs.feed.options import FeedConfig
from hsdump.prepare.chat.options import TemplateOptions
from hsdump.prepare.chat.renderer import Renderer
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.settings import DumpSettings, state_settings
from hsdump.store.dump.view import Provenance, members_of
from hsdump.store.formats.shards import Shards
from hsdump.store.formats.torch_files import ModelOpt
from hsdump.store.states.layout import PRE, StateSpec


class Backend(ABC):
    """Describes the states that a feed serves, and supplies the engines that produce them."""

    settings: DumpSettings  # those of a dump with the same states
    tokenizer: str | None  # its hash
    shares_prefixes: bool
    reads_excerpts = False  # else all of a conversation's states are made, to send some
    images: ImageSetup | None
    image_token: int | None = None  # only where states are computed from pixels
    servers: Sequence[Server] = ()  # the vLLM servers behind its engines

    @abstractmethod
    async def engines(self, stack: contextlib.AsyncExitStack) -> Sequence[Engine]:
        """Return the engines, not yet started. They are closed with `stack`."""


class ModelBackend(Backend):
    def __init__(self, config: FeedConfig) -> None:
        values = given_values(config)
        values.pop("api_key", None)  # this is the feed's key; vLLM's comes from the environment
        self._engines = engines = split(EngineSettings, values)
        check_vllm_flags(engines)
        warn_of_unused(engines.servers.vllm_flags)
        facts = read_model_facts(engines.model)
        layers, dtype = config.layer_ids(facts.num_layers), config.dtype or facts.dtype
        spec = StateSpec(layers, not config.no_final_state, dtype, facts.hidden_size)
        longest = facts.longest(facts.length_limit(config.max_seq_len))
        self.settings = state_settings(
            facts, spec, Shards.name, config.lora_path, max_seq_len=longest
        )
        self.tokenizer = Renderer(engines.model, TemplateOptions()).tokenizer_hash
        self.images = config.image_setup(engines.model, facts)
        self.image_token = facts.image_token
        self.shares_prefixes = not config.no_shared_prefixes

    async def engines(self, stack: contextlib.AsyncExitStack) -> Sequence[Engine]:
        engines = self._engines
        if uses_vllm(engines):
            own = partial(own_servers, engines, None, images=self.images)
            self.servers = await stack.enter_async_context(open_servers(engines.servers, own))
        return make_engines(engines, self.settings, self.images, self.servers)


class DumpBackend(Backend):
    shares_prefixes = False  # so that each conversation gets exactly its stored bits
    reads_excerpts = True

    def __init__(self, config: FeedConfig) -> None:
        assert config.dump
        dumps = [member.dump for member in members_of(config.dump)]
        stored = dumps[0].settings
        provenances = [Provenance.of(dump) for dump in dumps]
        layers = stored.layers
        if "layers" in config.model_fields_set:
            layers = resolve_layers(config.layers, stored.num_layers)
            require_layers(config.dump, stored.layers, layers, "Name fewer")
        source = DumpSource(config.dump, layers=layers)
        record = next((p.engine for p in provenances if p.engine), None)
        if not len(source) or not record:
            raise UsageError(
                f"{config.dump} holds no states to serve. To have them computed, give the feed "
                "--model and --layers in its place"
            )
        dtype = config.dtype or stored.spec.codec.decoded
        spec = StateSpec(layers, stored.final_state, dtype, stored.hidden_size)
        if not (layers or spec.final_state):
            raise UsageError(f"{config.dump} has no final state: name some --layers")
        fits_shards = not stored.final_state or all(PRE in readable_slots(dump) for dump in dumps)
        format = (Shards if fits_shards else ModelOpt).resolve(spec).name
        longest = max(dump.settings.max_seq_len for dump in dumps)
        own = {"format": format, "max_seq_len": longest, "window": source.window}
        self.settings = stored.model_copy(update=asdict(spec) | own)
        self.tokenizer = next((p.tokenizer for p in provenances if p.tokenizer), None)
        self.images = next((p.images for p in provenances if p.images), None)
        self._engine = DumpEngine(source, record)

    async def engines(self, stack: contextlib.AsyncExitStack) -> Sequence[Engine]:
        return [self._engine]


def backend_of(config: FeedConfig) -> Backend:
    return DumpBackend(config) if config.dump else ModelBackend(config)
