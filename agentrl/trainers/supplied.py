"""Conversations and texts that the user supplies, as segments to be learned by their likelihood."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from agentrl.chat import ChatFormat, plain_messages
from agentrl.engines.scripted import ScriptedEngine
from agentrl.errors import AgentRLError, TaskError
from agentrl.messages import Task, ToolSchema
from agentrl.rollouts.session import ContextFull, Session
from agentrl.sampling import Sampling
from agentrl.store import read_episodes
from agentrl.tasks import TaskSet
from agentrl.trajectory import Segment, StopReason


def load_supplied(spec: Any, seed: int) -> TaskSet:
    """As tasks load, or from a run folder: its episodes that ended well, with the best reward of their group."""
    if isinstance(spec, str | PathLike) and Path(spec, "run.json").is_file():
        spec = _best_episodes(Path(spec, "store"))
    return TaskSet.load(spec, seed=seed, answered=True)


def _best_episodes(store: Path) -> list[Task]:
    groups: dict[str, tuple[float, list[Task]]] = {}
    for episode in read_episodes(store):
        trajectory, reward = episode.trajectory, episode.trajectory.reward
        if trajectory.stop_reason != StopReason.DONE or not trajectory.turns or (reward is not None and reward <= 0):
            continue
        replies = [at for at, message in enumerate(trajectory.messages) if message["role"] == "assistant"]
        row = {"messages": trajectory.messages[: replies[-1] + 1], "first_trained": replies[-trajectory.num_turns :][0]}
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
            raise AgentRLError(f"none of {len(positions)} supplied rows could be used. The last: {problems[-1]}")
        return segments, len(problems)

    async def _encode(self, row: Task) -> list[Segment]:
        """A conversation is played through a session, so that it gets the very tokens and masks of a rollout."""
        if "messages" not in row:
            return [self._text_segment(row["text"])]
        messages, tools = plain_messages(row["messages"]), row.get("tools") or self.tools
        # An exported row says how much of it was the task.
        task = row.get("task") if isinstance(row.get("task"), dict) else {}
        first = max(1, row.get("first_trained") or len(task.get("messages") or ()))
        turns = [at for at in range(first, len(messages)) if messages[at]["role"] == "assistant"]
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
