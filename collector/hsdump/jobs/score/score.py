"""`hsdump score`: serve a drafter in stock vLLM, measure it, and prove its rounds."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.model_facts import ModelFacts, read_model_facts
from hsdump.common.options import ModelOptions, given_values
from hsdump.common.tasks import run_to_end
from hsdump.engines.vllm.command import without_drafter
from hsdump.engines.vllm.flags import flag_object, without_flag
from hsdump.engines.vllm.options import ServerOptions
from hsdump.engines.vllm.owned import OwnedServer, open_servers
from hsdump.engines.vllm.stock import stock_servers
from hsdump.jobs.generate.prompts import Prompter
from hsdump.jobs.score import result as results
from hsdump.jobs.score.asking import ROUND_METRICS, Asker, ServedReply
from hsdump.jobs.score.drafter import Drafter, find_drafter
from hsdump.jobs.score.options import ScoreConfig
from hsdump.jobs.score.prompts import Question, QuestionReader, prompt_folder
from hsdump.jobs.score.proving import ProofJob
from hsdump.jobs.score.report import plot_score, require_plottable
from hsdump.jobs.score.result import CacheTokens, ScoreResult, Throughput
from hsdump.jobs.score.speed import measure_speeds
from hsdump.jobs.score.target import choose_target, require_fit
from hsdump.store.dump.view import members_of
from hsdump.training.record import TargetModel
from hsdump.training.rounds.proof import RoundProof
from hsdump.training.servable import ADAPTER_NAME, override_flags

_SPECULATIVE = "--speculative-config"


def score(config: ScoreConfig) -> ScoreResult:
    """Score a drafter. A proof that fails raises nothing: see the result's `proof`."""
    if config.plot:
        require_plottable(config.plot)
    drafter = find_drafter(config.drafter)
    folder = prompt_folder(config, drafter)
    target = choose_target(config, drafter, members_of(folder)[0].dump if folder else None)
    speculative = _speculative_config(config, drafter, target)
    config = _for_target(config, target)
    model = config.part(ModelOptions)
    facts = read_model_facts(model)
    require_fit(drafter, facts)
    prompter = Prompter(model, config, thinking=config.thinking)
    scratch, fault = Path(tempfile.mkdtemp(prefix="hsdump-score-")), ""
    try:
        reader = QuestionReader(config, prompter, facts)
        servers = _Servers(config, prompter, facts, reader.read(folder, scratch), scratch)
        drafting = run_to_end(servers.measure(speculative))
        plain = run_to_end(servers.measure(None)) if config.speed else _Measured()
        proof = ProofJob(config, drafter, facts, scratch).run(drafting.replies)
        fault = proof.reason
    except HsdumpError as error:
        fault = str(error)
        raise
    finally:
        if str(scratch) not in fault:  # else it names a log in there
            shutil.rmtree(scratch, ignore_errors=True)
    drafting.left_out += reader.left_out
    result = _result(
        drafter, facts, None if config.base_url else speculative, drafting, plain, proof
    )
    if config.plot:
        plot_score(result, config.plot)
    return result


def _speculative_config(
    config: ScoreConfig, drafter: Drafter, target: TargetModel
) -> dict[str, Any]:
    """Add the user's own --speculative-config, which may change anything but the drafter."""
    flags, count = config.vllm_flags, config.num_speculative_tokens
    if short := next((word for word in flags if word.startswith("--spec-")), None):
        raise UsageError(f"give vLLM's {short} as a key of its {_SPECULATIVE}")
    own = drafter.speculative_config(is_target=drafter.path == target.model)
    given = flag_object(flags, _SPECULATIVE)
    if "model" in given and find_drafter(given.pop("model")).path != drafter.path:
        raise UsageError(f"vLLM's {_SPECULATIVE} names another model than {drafter.path}")
    return own | given | ({"num_speculative_tokens": count} if count else {})


def _for_target(config: ScoreConfig, target: TargetModel) -> ScoreConfig:
    """Fill in the target, and leave only those of vLLM's flags that hold without a drafter too."""
    own: dict[str, Any] = {"model": target.model, "revision": target.commit}
    if target.adapter and not config.lora:
        own["lora"] = f"{ADAPTER_NAME}={target.adapter}"
    flags = without_flag(without_drafter(config.vllm_flags), ROUND_METRICS[0])
    return config.model_copy(update=own | {"vllm_args": [*override_flags(target), *flags]})


@dataclass
class _Measured:
    """What one server gave."""

    replies: list[ServedReply] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    speeds: dict[int, float] = field(default_factory=dict)
    cache_tokens: int | None = None


@dataclass
class _Servers:
    """Starts a server with or without the drafter, in settings that are otherwise equal."""

    config: ScoreConfig
    prompter: Prompter
    facts: ModelFacts
    questions: Sequence[Question]
    scratch: Path

    async def measure(self, speculative: dict[str, Any] | None) -> _Measured:
        config, found = self.config, _Measured()
        async with open_servers(config, lambda: self._own(speculative)) as servers:
            asker = Asker(servers, config, self.prompter, drafts=bool(speculative))
            if speculative:
                asked = [question for question in self.questions for _ in range(config.n)]
                found.replies, found.left_out = await asker.ask(asked, "Scoring"), asker.left_out
                if not any(len(reply.accepted) for reply in found.replies):
                    raise HsdumpError("the server drafted nothing: raise --max-tokens")
                self.questions = [reply.question for reply in found.replies]
            if config.speed:
                title = f"{'With' if speculative else 'Without'} the drafter"
                found.speeds = await measure_speeds(
                    asker, self.questions, config.concurrency, title
                )
            found.cache_tokens = asker.endpoints[0].window.capacity or None
        return found

    def _own(self, speculative: dict[str, Any] | None) -> list[OwnedServer]:
        config, flags = self.config, self.config.vllm_flags
        if speculative:
            flags = [*flags, _SPECULATIVE, json.dumps(speculative), *ROUND_METRICS]
        return stock_servers(
            config.part(ModelOptions),
            ServerOptions.pick(given_values(config) | {"vllm_args": flags}),
            self.scratch / ("drafting" if speculative else "plain"),
            num_engines=1,
            default_args=self._default_flags,
        )

    def __post_init__(self) -> None:
        longest = max(len(question.ids) for question in self.questions) + self.config.max_tokens
        # Rounded up, so that drafts have room and vLLM can reuse what it compiled for a like run.
        length = self.facts.longest(1 << (longest + 64).bit_length())
        # LongRoPE's long factors are used only if the dump's flags or the user's ask for them.
        length = min(length, self.facts.short_rope_length or length)
        # --speed repeats prompts, and a cached one would cost less than a new one.
        self._default_flags = ["--max-model-len", str(length), "--no-enable-prefix-caching"]
        if not self.prompter.has_tokenizer:
            self._default_flags.append("--skip-tokenizer-init")


def _result(
    drafter: Drafter,
    target: ModelFacts,
    speculative: dict[str, Any] | None,
    drafting: _Measured,
    plain: _Measured,
    proof: RoundProof,
) -> ScoreResult:
    overall, expected = results.acceptance(drafting.replies), None
    if proof.expected_length and proof.served_length:
        expected = overall.served_length + (proof.expected_length - proof.served_length)
    speeds = {n: Throughput(speed, plain.speeds[n]) for n, speed in drafting.speeds.items()}
    return ScoreResult(
        **vars(overall),
        drafter=drafter.path,
        model=target.name,
        speculative_config=speculative,
        by_source=results.by_source(drafting.replies),
        by_context=results.by_context(drafting.replies),
        left_out=dict(drafting.left_out),
        proof=proof,
        expected_length=expected,
        rounds_that_differ=proof.rounds_that_differ,
        speedup={n: each.with_drafter / each.without_drafter for n, each in speeds.items()} or None,
        tokens_per_second=speeds or None,
        kv_cache_tokens=CacheTokens(drafting.cache_tokens, plain.cache_tokens),
    )
