"""The teacher in distillation: it gives its own logprob to each token that the student sampled."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor

from agentrl.concurrency import gather_or_cancel
from agentrl.errors import AgentRLError, ConfigError, import_extra
from agentrl.models.config import DeviceConfig
from agentrl.models.hardware import pick_device, pick_dtype
from agentrl.models.layerwise_loading import load_frozen
from agentrl.models.pretrained import load_processor, tokenizer_of
from agentrl.models.routes import without_experts
from agentrl.models.tree_logprobs import end_to_end, logprobs_by_tree
from agentrl.openai_client import client_options
from agentrl.trainers.config import TeacherConfig
from agentrl.trainers.frozen.host import FrozenHost
from agentrl.trajectory import Segment

PROBE = "Tokenizers differ on 12345 and\n\tindents"

Teacher = Callable[[Sequence[Segment]], Awaitable[Tensor]]
"""Gives its logprob, at temperature 1, for each token with mask 1."""


@asynccontextmanager
async def open_teacher(config: TeacherConfig, host: FrozenHost, tokenizer: Any) -> AsyncIterator[Teacher]:
    """Load a teacher, or connect to it. One with another tokenizer is refused, since ids would mean nothing to it."""
    name = str(config.teacher)
    if config.teacher_url:
        async with aclosing(ServedTeacher(name, config.teacher_url)) as served:
            await served.check(tokenizer)
            yield served.logprobs
        return
    if not tokenizer.get_vocab().items() <= tokenizer_of(load_processor(name)).get_vocab().items():
        raise ConfigError(f"the teacher {name} has another vocabulary than the model")
    async with host.load(LoadedTeacher, name) as teacher:
        yield teacher


class LoadedTeacher:
    def __init__(self, name: str, config: DeviceConfig) -> None:
        device = pick_device(config.device)
        self._policy = load_frozen(name, device, pick_dtype(device, config.dtype))
        self._token_budget = config.token_budget

    @torch.no_grad()
    def __call__(self, segments: Sequence[Segment]) -> Tensor:
        plain = [replace(segment, temperatures=[1.0] * len(segment.ids)) for segment in without_experts(segments)]
        return end_to_end(list(logprobs_by_tree(self._policy, plain, self._token_budget)), "logprobs")


class ServedTeacher:
    """A Completions endpoint that takes token ids and echoes their logprobs, as vLLM's does."""

    def __init__(self, model: str, url: str) -> None:
        self._model = model
        self._url = url
        self._openai = import_extra("openai", "openai")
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
