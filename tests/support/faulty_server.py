"""A stand-in for vLLM, for the faults that a real one will not show on demand.

It speaks real HTTP and runs the real plugin. Its "model" is a formula, which `expected_states`
repeats. Run as a script, it takes the place of the server that `hsdump run` starts.
"""

import logging
import os
import sys
from functools import partial
from pathlib import Path

import torch
from aiohttp import web

from hsdump.common.weights import weights_revision
from hsdump.engines.base import PROBE_TOKENS
from hsdump.engines.trial import TRIAL_ARG
from hsdump.engines.vllm.channel import Channel, ServerInfo, new_key
from hsdump.engines.vllm.plugin_setup import ENV_NAME, PluginSetup
from hsdump.store.dump.engine_record import EngineRecord
from hsdump_vllm.attempts import ABANDONED_SECONDS, Attempts
from hsdump_vllm.ring import Ring
from hsdump_vllm.runners import NewRequest, Span, Step
from hsdump_vllm.tap import Tap, name_states
from hsdump_vllm.trials import Trials

LAYERS, DEPTH, WIDTH = (2, 4, 5), 8, 128  # as in the tiny models
CRASH_TOKEN, HANG_ONCE_TOKEN = 501, 502  # for the script


def expected_states(ids, layer):
    running = torch.tensor(ids).cumsum(0)[:, None]
    return ((running * (layer + 1) + torch.arange(WIDTH)) % 61 + 1).bfloat16()


class FaultyServer:
    """`fault(server, ids)` may return a reply of its own, and `spoil(ids, aux)` edit the states."""

    def __init__(
        self,
        model,
        channel,
        fault=None,
        spoil=None,
        key=None,
        *,
        max_model_len=300,
        step_tokens=128,
        comes_back=False,
        lora_path=None,
        abandoned_seconds=ABANDONED_SECONDS,
    ):
        self.abandoned_seconds = abandoned_seconds
        self.model, self.channel = str(model), Channel(channel)
        self.fault, self.spoil, self.key = fault, spoil, key
        self.max_model_len, self.lora_path = max_model_len, lora_path
        self.step_tokens = step_tokens
        self.comes_back = comes_back  # at the first health check after a death
        self.engine_errors = []  # each would have killed a real engine
        self.prompts = []  # probes and trials aside
        self.down = False
        self.boot()

    def boot(self):
        info = ServerInfo(
            instance=new_key(),
            model=self.model,
            revision=weights_revision(self.model),
            num_layers=DEPTH,
            hidden_size=WIDTH,
            layers=LAYERS,
            final_state=True,
            dtype="bf16",
            max_model_len=self.max_model_len,
            step_tokens=self.step_tokens,
            record=EngineRecord(engine="a stand-in"),
        )
        self.decoder = torch.nn.Sequential(torch.nn.RMSNorm(WIDTH, eps=1e-6)).requires_grad_(False)
        logger = logging.getLogger("stand-in")
        attempts = Attempts(self.channel, info, self.decoder, logger, self.abandoned_seconds)
        self.head = torch.linspace(-1, 1, 8 * WIDTH).sin().view(8, WIDTH)
        named = partial(name_states, (*LAYERS, DEPTH), info)
        self.trials = Trials(named, self.logits, self.channel, logger)
        self.tap = Tap(
            (*LAYERS, DEPTH), info, Ring(torch.device("cpu"), 1 << 17, 1 << 20), attempts
        )

    def logits(self, states):
        return states.float() @ self.head.T

    def answer_trial(self, ids, arguments):
        aux = [expected_states(ids, layer) for layer in (*LAYERS, DEPTH)]
        name, post = new_key(), self.decoder(aux[-1].float()).bfloat16()
        new, span = NewRequest(name, ids, arguments), Span(name, 0, 0, len(ids))
        self.trials.observe(Step(set(), [new], [span], aux, post))
        values = self.logits(post[-1]).log_softmax(0).tolist()
        top = {f"token_id:{token}": value for token, value in enumerate(values)}
        return web.json_response({"choices": [{"logprobs": {"top_logprobs": [top]}}]})

    async def handle(self, request):
        if self.down and self.comes_back and request.path == "/health":
            self.boot()
            self.down = False
        if self.down:
            return web.Response(status=503)
        if request.path == "/health":
            return web.Response()
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.Response(status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": self.model}, {"id": "tiny"}]})
        body = await request.json()
        if TRIAL_ARG in body["vllm_xargs"]:
            return self.answer_trial(*body["prompt"], body["vllm_xargs"])
        for ids in body["prompt"]:
            if len(ids) > len(PROBE_TOKENS):
                self.prompts.append(ids)
                if self.fault and (reply := await self.fault(self, ids)) is not None:
                    return reply
        for ids in body["prompt"]:
            aux = [expected_states(ids, layer) for layer in (*LAYERS, DEPTH)]
            aux = self.spoil(ids, aux) if self.spoil else aux
            name, post = new_key(), self.decoder(aux[-1].float()).bfloat16()
            new = NewRequest(name, ids, body["vllm_xargs"], lora_path=self.lora_path)
            try:
                self.tap.capture(Step(set(), [new], [Span(name, 0, 0, len(ids))], aux, post))
            except Exception as error:
                self.engine_errors.append(error)
                raise
        return web.json_response({})

    def app(self):
        app = web.Application()
        app.router.add_route("*", "/{route:.*}", self.handle)
        return app


async def _scripted_fault(_, ids):
    if CRASH_TOKEN in ids:
        print("RuntimeError: out of memory", flush=True)
        os.kill(os.getpid(), 9)
    marker = Path(os.environ["HUNG_ONCE"])
    if HANG_ONCE_TOKEN in ids and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), 19)  # SIGSTOP


if __name__ == "__main__":
    setup = PluginSetup.model_validate_json(os.environ[ENV_NAME])
    web.run_app(FaultyServer(sys.argv[1], setup.channel, _scripted_fault).app(), path=sys.argv[-1])
