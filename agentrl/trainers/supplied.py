"""Conversations and texts that the user supplies, as segments to be learned by their likelihood."""

import json
import logging
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

from agentrl.chat import ChatFormat, plain_messages
from agentrl.chat.plain import tool_schemas
from agentrl.engines.scripted import ScriptedEngine
from agentrl.errors import AgentRLError, ConfigError, TaskError
from agentrl.messages import Task, ToolSchema
from agentrl.rollouts.session import ContextFull, Session
from agentrl.sampling import Sampling
from agentrl.store import read_episodes
from agentrl.tasks import TaskSet
from agentrl.trainers.run_folder import RunFolder
from agentrl.trajectory import ENDPOINT_REPLIES, Segment, StopReason

logger = logging.getLogger(__name__)

MAX_SKIPPED = 100
"""This many unusable rows on end mean that the data does not fit the recipe."""


def load_supplied(spec: Any, seed: int) -> TaskSet:
    """As tasks load, or from a run folder: its episodes that ended well, with the best reward of their group."""
    if isinstance(spec, str | PathLike) and Path(spec, "run.json").is_file():
        folder, spec = spec, _best_episodes(RunFolder.open(spec).store)
        if not spec:
            raise ConfigError(
                f"{folder} has no episode that ended `done` with a reward above 0; export it and pick rows yourself"
            )
    return TaskSet.load(spec, seed=seed, answered=True)


def _best_episodes(store: Path) -> list[Task]:
    groups: dict[str, tuple[float, list[Task]]] = {}
    for episode in read_episodes(store):
        trajectory, reward = episode.trajectory, episode.trajectory.reward
        if trajectory.stop_reason != StopReason.DONE or not trajectory.turns or (reward is not None and reward <= 0):
            continue
        row = episode.exported()
        row["segments"] = [{"mask": segment["mask"]} for segment in row["segments"]]  # the rest would fill memory
        best, rows = groups.get(episode.tags["group"], (0.0, []))
        if (reward or 0.0) >= best:
            groups[episode.tags["group"]] = reward or 0.0, [*rows, row] if (reward or 0.0) == best else [row]
    return [row for group in sorted(groups) for row in groups[group][1]]


@dataclass(frozen=True, kw_only=True)
class SuppliedData:
    rows: TaskSet
    chat_format: ChatFormat
    tools: list[ToolSchema]
    """The agent's, for rows that name none."""
    max_tokens: int | None

    async def segments(self, positions: range) -> tuple[list[Segment], int]:
        """The rows at these positions of the seeded order, and how many of them could not be encoded."""
        segments, problems = [], []
        for position in positions:
            try:
                segments += await self._encode(self.rows.draw(position).task)
            except (TaskError, ContextFull) as error:
                problems.append(error)
        if problems and not segments:
            if len(problems) >= MAX_SKIPPED:
                raise AgentRLError(f"none of {len(positions)} supplied rows could be used. The last: {problems[-1]}")
            await self.segments(range(positions.stop, positions.stop + MAX_SKIPPED))  # raises unless it was bad luck
        if problems:
            logger.warning("skipped %d of %d supplied rows. The last: %s", len(problems), len(positions), problems[-1])
        return segments, len(problems)

    async def _encode(self, row: Task) -> list[Segment]:
        """A conversation is played through a session, so that it gets the very tokens and masks of a rollout."""
        if "messages" not in row:
            return [self._text_segment(row["text"])]
        messages, turns = plain_messages(row["messages"]), _trained_turns(row)
        try:
            tools = self.tools if row.get("tools") is None else tool_schemas(_unpacked(row["tools"]))
        except ValueError as error:
            raise TaskError(f"`tools` must be a list of function schemas, or that as JSON: {error}") from error
        replies = [self.chat_format.encode_reply(messages[:at], messages[at], tools) for at in turns]
        sampling = Sampling(max_new_tokens=max(map(len, replies), default=1))
        session = Session(ScriptedEngine(replies), self.chat_format, sampling=sampling, max_tokens=self.max_tokens)
        for at in turns:
            await session.complete(messages[:at], tools)
        return session.trajectory().segments

    def _text_segment(self, text: str) -> Segment:
        tokenizer = self.chat_format.tokenizer
        ids = [*tokenizer.encode(text, split_special_tokens=True), tokenizer.eos_token_id][: self.max_tokens]
        size = len(ids)
        return Segment(
            ids=ids, mask=[0] + [1] * (size - 1), logprobs=[0.0] * size, versions=[-1] * size, temperatures=[1.0] * size
        )


def _trained_turns(row: Task) -> list[int]:
    """Where the replies to learn stand among the messages. A `weight` of 0 is how OpenAI's files leave one out."""
    messages, first = row["messages"], row.get("first_trained") or 1
    turns = [at for at, m in enumerate(messages) if at >= first and m["role"] == "assistant" and m.get("weight") != 0]
    if not row.keys() >= {"task", "segments", "stop_reason"}:
        return turns
    # In an exported episode, worked examples that came from the task or the agent are not the model's replies.
    sampled = sum(pair == (0, 1) for segment in row["segments"] for pair in pairwise(segment["mask"]))
    sampled += (_unpacked(row.get("counters")) or {}).get(ENDPOINT_REPLIES) or 0
    given = len(_unpacked(row["task"]).get("messages") or ())
    return [at for at in turns[max(0, len(turns) - sampled) :] if at >= given]


def _unpacked(value: Any) -> Any:
    """Parquet and CSV hold a value whose shape differs from row to row as JSON text."""
    return json.loads(value or "null") if isinstance(value, str) else value
