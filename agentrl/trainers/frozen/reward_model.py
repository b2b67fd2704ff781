"""A sequence classifier as a reward. It has its own tokenizer, and scores each group as it finishes."""

import math
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import torch
import transformers
from jinja2 import TemplateError

from agentrl.errors import ConfigError
from agentrl.messages import Message, text_of
from agentrl.models.config import DeviceConfig
from agentrl.models.hardware import pick_device, pick_dtype
from agentrl.models.pretrained import context_length, loading
from agentrl.rollouts.group import Group, GroupRunner, Job
from agentrl.rollouts.outcomes import Outcome
from agentrl.store import Episodes

PART = "reward_model"
Score = Callable[[Sequence[list[Message]]], Awaitable[list[float]]]
"""A reward model that has loaded, wherever it runs: from conversations to their scores."""


class RewardModel:
    def __init__(self, name: str, config: DeviceConfig) -> None:
        device = pick_device(config.device)
        with loading(name):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                name, dtype=pick_dtype(device, config.dtype), output_loading_info=True, trust_remote_code=False
            )
        if report["missing_keys"]:
            raise ConfigError(f"{name} is not a reward model: it has no {min(report['missing_keys'])}")
        self.model = model.to(device).eval()

    @torch.no_grad()
    def __call__(self, conversations: Sequence[list[Message]]) -> list[float]:
        """The single output, or the probability of the last label. Equal conversations are scored once."""
        encoded = [tuple(self._encode(messages)) for messages in conversations]
        scores = {}
        for ids in set(encoded):
            logits = self.model(torch.tensor([ids], device=self.model.device)).logits[0].float()
            scores[ids] = (logits if len(logits) == 1 else logits.softmax(0))[-1].item()
        return [scores[ids] for ids in encoded]

    def _encode(self, messages: list[Message]) -> list[int]:
        """A conversation that is too long loses its middle, so that the question and the answer both stay."""
        ids = self._encode_whole(messages)
        longest = self.tokenizer.model_max_length
        limit = min(longest, context_length(self.model.config) or longest)
        return ids if len(ids) <= limit else ids[: limit // 2] + ids[limit // 2 - limit :]

    def _encode_whole(self, messages: list[Message]) -> list[int]:
        tokenizer = self.tokenizer
        if not tokenizer.chat_template:
            # A reply with no template around it continues the text before it.
            pieces = (
                ("" if m["role"] == "assistant" and text_of(m)[:1].isspace() else "\n") + text_of(m) for m in messages
            )
            return tokenizer("".join(pieces).strip(), split_special_tokens=True, verbose=False).input_ids
        controls = "|".join(map(re.escape, sorted(tokenizer.get_added_vocab(), key=len, reverse=True)))
        # A zero-width space keeps a control token that the policy wrote from ending a turn.
        turns = [
            {"role": m["role"], "content": re.sub(controls or "$^", lambda t: f"{t[0][0]}\u200b{t[0][1:]}", _said(m))}
            for m in messages
        ]
        try:
            return tokenizer.apply_chat_template(turns, return_dict=False)
        except TemplateError as error:
            raise ConfigError(f"the reward model's chat template refuses the conversation: {error}") from error


def _said(message: Message) -> str:
    calls = (f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("tool_calls") or ())
    return "\n".join(filter(None, [text_of(message), *calls]))


@dataclass(frozen=True)
class RewardModelRunner:
    """Runs groups, and adds a reward model's score. It does so in the driver, since workers cannot reach its GPU."""

    runner: GroupRunner
    episodes: Episodes
    score: Score
    reference_column: str | None

    async def run_group(self, job: Job) -> Group:
        reference = job.task.get(self.reference_column) if self.reference_column else None
        if self.reference_column and not isinstance(reference, str):
            return Group(skipped=f"the task has no text in its column {self.reference_column!r}")
        group = await self.runner.run_group(job)
        start = time.perf_counter()
        # A resumed group may have been scored already.
        earned = group.rewards
        unscored = [key for key in earned if PART not in group.episodes[key].get("rewards", {})]
        outcomes = group.outcomes
        keys = [key for key in unscored if outcomes[key] != Outcome.FAILED]
        conversations = [episode.trajectory.messages for episode in await self.episodes.get(keys)]
        scores = await self.score(conversations)
        if reference is not None:
            baselines = await self.score([_with_reply(each, reference) for each in conversations])
            scores = [own - baseline for own, baseline in zip(scores, baselines, strict=True)]
        episodes = dict(group.episodes)
        for key, value in zip(keys, scores, strict=True):
            if math.isfinite(value):
                parts = episodes[key].get("rewards", {}) | {PART: value}
                episodes[key] = episodes[key] | {"reward": earned[key] + value, "rewards": parts}
            else:
                episodes[key] = episodes[key] | {
                    "outcome": Outcome.FAILED.value,
                    "error": f"the reward model gave {value}",
                }
        group = replace(group, episodes=episodes, reward_seconds=group.reward_seconds + time.perf_counter() - start)
        group = group.counted()
        await self.episodes.tag(group.episodes, group.episodes.values())
        return group


def _with_reply(messages: list[Message], reply: str) -> list[Message]:
    last = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=len(messages))
    return [*messages[:last], {"role": "assistant", "content": reply}]
