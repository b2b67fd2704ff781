"""Episodes on an OpenAI-compatible chat endpoint. It takes and gives text, so they have messages but no tokens."""

import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import urlsplit

from agentrl.chat.normalise import chosen_tool, plain_message
from agentrl.chat.record import segment_indices
from agentrl.errors import ConfigError, EngineError, TaskError, import_extra
from agentrl.images import plain_data_url
from agentrl.messages import Message, ToolSchema, text_of
from agentrl.openai_client import client_options, is_openai
from agentrl.rollouts.base_session import BaseSession, Reply, TurnRequest
from agentrl.rollouts.config import EpisodeConfig
from agentrl.sampling import Sampling
from agentrl.trajectory import ENDPOINT_REPLIES, Trajectory, Turn

KEY = "AGENTRL_ENDPOINT_KEY"
RETRIES = 5
"""The client backs off between them, and for as long as a rate limit asks."""
PROBE_SECONDS = 60
_TOO_LONG = re.compile(r"context[_ ](length|size|window)|(prompt|input) is too long|maximum model length", re.I)
"""Only OpenAI has a code for this. Other servers say it in words."""


class _Refused(TaskError):
    """The endpoint is up, and will not take this request."""


class _TooLong(_Refused):
    pass


@dataclass(frozen=True, kw_only=True)
class Completion:
    message: Message
    was_cut: bool
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    url: str
    model: str
    client: Any
    omitted: tuple[str, ...] = ()
    """Optional fields that this endpoint refuses."""

    @classmethod
    @asynccontextmanager
    async def connect(cls, model: str, config: EpisodeConfig, sampling: Sampling) -> AsyncIterator[Self]:
        """Asks for one reply, so that a wrong URL, key, model or setting is found before a folder is tied to it."""
        url = _checked(str(config.endpoint))
        openai = import_extra("openai", "openai")
        key = os.environ.get(KEY) or (os.environ.get("OPENAI_API_KEY") if is_openai(url) else None)
        options = client_options(url, key)
        async with openai.AsyncOpenAI(**options, max_retries=RETRIES, timeout=config.episode_timeout) as client:
            probe = cls(url=url, model=model, client=client.with_options(max_retries=1, timeout=PROBE_SECONDS))
            yield replace(probe, client=client, omitted=await probe._refused_fields(sampling))

    async def _refused_fields(self, sampling: Sampling) -> tuple[str, ...]:
        """Send what episodes will send. If that is refused, try without the fields that change no distribution."""
        choices: list[tuple[str, ...]] = [(), ("seed",)]
        if sampling.top_p == 1:
            choices += [("top_p",), ("seed", "top_p")]
        hello = [{"role": "user", "content": "Say hello."}]
        for omitted in choices:
            try:
                await replace(self, omitted=omitted).complete(messages=hello, **_sampling_fields(sampling))
                return omitted
            except _Refused as error:
                refusal = error
            except EngineError as error:
                if getattr(error.__cause__, "status_code", None) == 429:  # it is busy, so it is there
                    return omitted
                raise ConfigError(str(error)) from error
        raise ConfigError(str(refusal)) from refusal

    async def complete(self, **request: Any) -> Completion:
        """Ask for one reply. A failure that every episode would meet is a ConfigError, which stops the run."""
        openai = import_extra("openai", "openai")
        request = {name: value for name, value in request.items() if name not in self.omitted}
        try:
            answer = await self.client.chat.completions.create(model=self.model, **request)
        except openai.APIStatusError as error:
            said = f"{self.url} answered: {error!s:.500}"
            if error.status_code == 401:
                raise ConfigError(f"{said}. Give its key as {KEY}") from error
            if error.status_code in (404, 405):
                raise ConfigError(
                    f"{said}. Check that it serves {self.model!r}; a base URL often ends in /v1"
                ) from error
            if error.status_code in (400, 413, 422):
                raise (_TooLong if _TOO_LONG.search(str(error)) else _Refused)(said) from error
            raise EngineError(said) from error
        except (openai.OpenAIError, ValueError) as error:
            raise EngineError(f"no answer from {self.url}: {error.__cause__ or error!s:.500}") from error
        try:
            choice = answer.choices[0]
            if choice.finish_reason in ("error", "abort"):
                raise EngineError(f"{self.url} broke off its reply: finish_reason is {choice.finish_reason}")
            given = choice.message.model_dump(warnings=False)
            given |= {"role": "assistant", "content": given["content"] or given.get("refusal")}
            return Completion(
                message=plain_message(given, allow_paths=False, allow_urls=False),
                was_cut=choice.finish_reason == "length",
                prompt_tokens=int(getattr(answer.usage, "prompt_tokens", None) or 0),
                completion_tokens=int(getattr(answer.usage, "completion_tokens", None) or 0),
            )
        except (AttributeError, LookupError, TypeError, ValueError, TaskError) as error:
            raise EngineError(f"{self.url} did not answer with a chat completion: {answer!r:.300}") from error


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ConfigError(f"endpoint must be a base URL such as http://127.0.0.1:8000/v1, not {url!r:.80}")
    if "@" in parts.netloc or parts.query:
        raise ConfigError(f"the endpoint's URL is saved with the run, so it takes no password or query; set {KEY}")
    return url


class EndpointSession(BaseSession):
    """Gets its replies from an endpoint. Its trajectory has messages and turns, but no segments."""

    def __init__(self, endpoint: Endpoint, *, sampling: Sampling, max_tokens: int | None, group_seed: int = 0) -> None:
        super().__init__(sampling=sampling, max_tokens=max_tokens, group_seed=group_seed)
        self._endpoint = endpoint

    @property
    def model_name(self) -> str:
        return self._endpoint.model

    def _sibling(self, sampling: Sampling) -> "EndpointSession":
        return EndpointSession(
            self._endpoint, sampling=sampling, max_tokens=self.max_tokens, group_seed=self.group_seed
        )

    async def _answer(self, request: TurnRequest) -> Reply:
        if request.top_logprobs:
            raise ConfigError("an episode on an endpoint has no tokens, and so no top_logprobs")
        room = self.context_limit.reply_tokens(0, request.sampling.max_new_tokens)
        optional = {
            "tools": [_standard(tool) for tool in request.tools],
            "tool_choice": _tool_choice(request.tool_choice),
            "stop": request.stop,
        }
        given: dict[str, Any] = {name: value for name, value in optional.items() if value}
        if request.tools and not request.sampling.parallel_tool_calls:
            given["parallel_tool_calls"] = False
        prompt = [node.message for node in request.path]
        key = self.log.key(self.role_name, json.dumps([prompt, request.tools]), request.manner)
        if logged := self.log.logged_reply(key):
            completion = Completion(**logged)
        else:
            try:
                with self.engine_watch.request(request.path[-1]):
                    completion = await self._endpoint.complete(
                        messages=[_with_plain_images(message) for message in prompt],
                        **_sampling_fields(replace(request.sampling, max_new_tokens=room)),
                        **given,
                    )
            except _TooLong as error:
                raise self.context_limit.error(str(error)) from error
            await self.log.add_reply(key, vars(completion))
        self.context_limit.reply_tokens(completion.prompt_tokens, room)  # Only now can a long prompt be refused.
        message = completion.message
        if request.on_delta and message.get("reasoning_content"):
            request.on_delta("reasoning", message["reasoning_content"])
        if request.on_delta and text_of(message):
            request.on_delta("content", text_of(message))
        self._counters.update(prompt_tokens=completion.prompt_tokens, completion_tokens=completion.completion_tokens)
        turn = self._add_turn(request, message, self._latest_turn(request.path), completion.was_cut)
        return Reply(
            message=turn.reply.handed_out or {},
            finish="length" if completion.was_cut else "stop",
            prompt_tokens=completion.prompt_tokens,
            turn=len(self._turns) - 1,
            record=turn,
        )

    def trajectory(self) -> Trajectory:
        kept = self._kept_turns()
        places = zip(kept, segment_indices(kept), strict=True)
        turns = [Turn(segment=index, start=0, end=0, reward=turn.reward) for turn, index in places]
        trajectory = self._trajectory_of([], turns)
        trajectory.counters[ENDPOINT_REPLIES] = len(turns)
        return trajectory


def _sampling_fields(sampling: Sampling) -> dict[str, Any]:
    """Even the defaults are sent, since a server fills any gap from the model's generation config."""
    fields: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    fields["max_completion_tokens"] = sampling.max_new_tokens
    if sampling.seed is not None:
        fields["seed"] = sampling.seed % 2**31  # some servers take no more
    if sampling.json_schema == {"type": "object"}:
        fields["response_format"] = {"type": "json_object"}
    elif sampling.json_schema is not None:
        named = {"name": "answer", "schema": sampling.json_schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    if sampling.top_k:
        fields["extra_body"] = {"top_k": sampling.top_k}
    return fields


def _with_plain_images(message: Message) -> Message:
    """An endpoint's own decoder may show a transparent or 16-bit image as all black or all white."""
    if isinstance(message["content"], str):
        return message
    parts = [
        part | {"image_url": {"url": plain_data_url(part["image_url"]["url"])}} if "image_url" in part else part
        for part in message["content"]
    ]
    return message | {"content": parts}


def _standard(tool: ToolSchema) -> ToolSchema:
    """Our schemas also describe the result, for chat templates. A strict server refuses that."""
    known = ("name", "description", "parameters", "strict")
    return tool | {"function": {name: value for name, value in tool["function"].items() if name in known}}


def _tool_choice(choice: str | dict[str, Any]) -> str | dict[str, Any] | None:
    if choice in ("auto", "none", "required"):
        return choice if choice == "required" else None
    return {"type": "function", "function": {"name": chosen_tool(choice)}}
