"""The teacher in distillation: it gives its own logprob to each token that the student sampled."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from agentrl.concurrency import gather_or_cancel
from agentrl.errors import AgentRLError, ConfigError, import_extra
from agentrl.models.hardware import ComputeThread, pick_device, pick_dtype
from agentrl.models.policy import Policy
from agentrl.models.pretrained import load_processor
from agentrl.models.scoring import end_to_end, score
from agentrl.openai_client import client_options
from agentrl.settings import Settings
from agentrl.trainers.frozen.host import Scorer, load_scorer
from agentrl.trainers.torch.layers import load_frozen
from agentrl.trajectory import Segment

PROBE = "Tokenizers differ on 12345 and\n\tindents"


class Teacher(Protocol):
    async def logprobs(self, segments: Sequence[Segment]) -> Tensor:
        """At temperature 1, for each token with mask 1."""
        ...

    async def aclose(self) -> None: ...


async def load_teacher(settings: Settings, tokenizer: Any, compute: ComputeThread, gpus: int | None = None) -> Teacher:
    """Token ids mean nothing to a teacher with another tokenizer, so one is refused."""
    name = str(settings.teacher)
    if settings.teacher_url:
        served = ServedTeacher(name, settings.teacher_url)
        try:
            await served.check(tokenizer)
        except BaseException:
            await served.aclose()
            raise
        return served
    theirs = load_processor(name)
    if not tokenizer.get_vocab().items() <= getattr(theirs, "tokenizer", theirs).get_vocab().items():
        raise ConfigError(f"the teacher {name} has another vocabulary than the model")
    return LoadedTeacher(await load_scorer(TeacherModel.load, name, settings, compute, gpus))


@dataclass(frozen=True)
class TeacherModel:
    policy: Policy
    token_budget: int | None

    @classmethod
    def load(cls, name: str, settings: Settings) -> Self:
        device = pick_device(settings.device)
        return cls(load_frozen(name, device, pick_dtype(device, settings.dtype)), settings.token_budget)

    @torch.no_grad()
    def score(self, segments: Sequence[Segment]) -> Tensor:
        return end_to_end(list(score(self.policy, segments, self.token_budget)), "logprobs")


@dataclass(frozen=True)
class LoadedTeacher:
    scorer: Scorer

    async def logprobs(self, segments: Sequence[Segment]) -> Tensor:
        return await self.scorer.score([replace(s, temperatures=[1.0] * len(s.ids)) for s in segments])

    async def aclose(self) -> None:
        await self.scorer.aclose()


class ServedTeacher:
    """A Completions endpoint that takes token ids and echoes their logprobs, as vLLM's does."""

    def __init__(self, model: str, url: str) -> None:
        self._model, self._url, self._openai = model, url, import_extra("openai", "openai")
        # Its own variable, so that a key meant for OpenAI never goes to another host.
        self._client = self._openai.AsyncOpenAI(**client_options(url, os.environ.get("AGENTRL_TEACHER_KEY")))

    async def check(self, tokenizer: Any) -> None:
        ids = tokenizer.encode(PROBE, add_special_tokens=False)
        if not (await self._echo(ids)).text.strip().startswith(tokenizer.decode(ids).strip()):
            raise ConfigError(f"the teacher at {self._url} reads token ids differently: it has another tokenizer")

    async def logprobs(self, segments: Sequence[Segment]) -> Tensor:
        if any(segment.images for segment in segments):
            raise ConfigError("a served teacher cannot be shown images; leave out teacher_url to load it here")
        choices = await gather_or_cancel(self._echo(segment.ids) for segment in segments)
        kept = (compress(c.logprobs.token_logprobs, s.mask) for c, s in zip(choices, segments, strict=True))
        return torch.tensor(list(chain(*kept)))

    async def _echo(self, ids: list[int]) -> Any:
        try:
            reply = await self._client.completions.create(
                model=self._model, prompt=ids, echo=True, logprobs=0, max_tokens=1, temperature=1.0
            )
        except self._openai.OpenAIError as error:
            raise AgentRLError(f"the teacher at {self._url} failed: {error}") from error
        choice = reply.choices[0]
        if not choice.logprobs or len(choice.logprobs.token_logprobs or ()) not in (len(ids), len(ids) + 1):
            raise ConfigError(f"the teacher at {self._url} does not echo one logprob for each token of the prompt")
        return choice

    async def aclose(self) -> None:
        await self._client.close()
