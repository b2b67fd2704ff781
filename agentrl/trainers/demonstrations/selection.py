"""Loading the rows to imitate, and leaving out those that are bad examples."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from agentrl.errors import ConfigError, TaskError
from agentrl.messages import Task
from agentrl.runs.folder import RunFolder
from agentrl.store import read_episodes
from agentrl.tasks import Source, TaskSet
from agentrl.tasks.rows import IndexedRows, ListedRows, PickedRows, Spool
from agentrl.tasks.task_set import named_sources
from agentrl.tasks.values import cell, columns_named, content_hash, unpacked
from agentrl.trajectory import StopReason

_LABELS = ("label", "kto_tag")


def open_demonstrations(spec: Any, seed: int, held_out_from: Sequence[Any] | None = None) -> TaskSet:
    """Load every row, good or bad, from wherever tasks may come from, or from run folders."""
    sources = [_with_episodes(source) for source in named_sources(spec)]
    return TaskSet.load(sources, seed=seed, answered=True, held_out_from=held_out_from)


def _with_episodes(source: Source) -> Source:
    paths = source.tasks if isinstance(source.tasks, list | tuple) else [source.tasks]
    if not paths or not all(isinstance(path, str | PathLike) and Path(path, "run.json").is_file() for path in paths):
        return source
    return replace(source, tasks=StoredEpisodes(paths))


class StoredEpisodes(IndexedRows):
    """The episodes of run folders, as an export has them."""

    def __init__(self, folders: Sequence[str | PathLike[str]]) -> None:
        self._spool = Spool()
        self._hashes = []
        for folder in folders:
            for episode in read_episodes(RunFolder.open(folder).store):
                row = episode.exported()
                row["segments"] = [{"mask": segment["mask"]} for segment in row["segments"]]
                self._spool.extend([json.dumps(row).encode()])
                self._hashes.append(content_hash([row["messages"], row["reward"]]))
        super().__init__(", ".join(map(str, folders)), len(self._spool), ["stop_reason"])

    def row(self, index: int) -> Any:
        return json.loads(self._spool[index])

    def digest(self) -> str:
        return content_hash(self._hashes)

    def former_digest(self) -> str:
        """Version 0.1 hashed the best episodes of each group, among those that were done and not at or below 0."""
        groups: dict[str, list[Task]] = {}
        for row in map(self.row, range(len(self._spool))):
            if row["stop_reason"] == StopReason.DONE and (row["reward"] is None or row["reward"] > 0):
                groups.setdefault(row["group"], []).append(row)
        best = {group: max(row["reward"] or 0 for row in rows) for group, rows in groups.items()}
        chosen = [row for group in sorted(groups) for row in groups[group] if (row["reward"] or 0) == best[group]]
        return ListedRows(chosen, self.label).digest()


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Decides which rows are imitated: episodes that passed, and rows that are not labelled as bad."""

    pass_reward: float = 1.0
    keep_episode: Callable[[Task], Any] | None = None
    reports: list[str] = field(default_factory=list)
    """A line for each source that rows were chosen from."""

    def apply(self, rows: TaskSet) -> TaskSet:
        chosen = rows.narrow(self._pick)
        for source, stream in chosen.streams().items():  # a stream is judged as it is drawn
            rewarded = _has_rewards(map(stream.row, range(stream.taken)))
            chosen.vet(source, (), partial(self._refuse_unwanted, rewarded))
        return chosen

    def _pick(self, rows: IndexedRows) -> IndexedRows:
        has_episodes = "stop_reason" in rows.columns
        if rows.size is None or not (has_episodes or columns_named(tuple(rows.columns), _LABELS)):
            return rows
        every = range(rows.size)
        rewarded = has_episodes and _has_rewards(map(rows.row, every))
        kept = [index for index in every if self._wants(rows.row(index), rewarded)]
        report = f"kept {len(kept)} of {rows.size} {self._rule(has_episodes, rewarded)}"
        if not kept:
            advice = ". Choose others with pass_reward or keep_episode" if has_episodes else ""
            raise ConfigError(f"{rows.label} has nothing to imitate: {report}{advice}")
        self.reports.append(f"{rows.label}: {report}")
        return PickedRows(rows, kept)

    def _rule(self, has_episodes: bool, rewarded: bool) -> str:
        if not has_episodes:
            return "rows, those not labelled false"
        if self.keep_episode:
            return "episodes, those that did not fail and that keep_episode chose"
        passing = f" with a reward of at least {self.pass_reward:g}" if rewarded else "; none has a reward"
        return f"episodes, those that ended `done`{passing}"

    def _refuse_unwanted(self, rewarded: bool, row: Task) -> None:
        if not self._wants(row, rewarded):
            raise TaskError("it is labelled false, or is an episode that did not pass")

    def _wants(self, row: Task, rewarded: bool) -> bool:
        if not _is_episode(row):
            return not _is_labelled_false(row)
        reward = _reward(row)
        failed = row.get("error") or row["stop_reason"] in (StopReason.ERROR, StopReason.TIMEOUT)
        if failed or (rewarded and reward is None):
            return False
        if self.keep_episode:
            return self._user_wants(row)
        return row["stop_reason"] == StopReason.DONE and (reward is None or reward >= self.pass_reward)

    def _user_wants(self, row: Task) -> bool:
        """Ask `keep_episode`. It gets the same values from a run folder, JSONL and Parquet."""
        assert self.keep_episode
        nested = {name: unpacked(row.get(name), name) or {} for name in ("task", "messages", "counters", "rewards")}
        episode = {"step": None, "error": None} | row | nested | {"reward": _reward(row)}
        try:
            return bool(self.keep_episode(episode))
        except Exception as error:
            raise ConfigError(f"keep_episode raised {error!r} on the episode {row.get('id')}") from error


def _is_episode(row: Task) -> bool:
    """Whether a row is an exported episode. Other data sets have a `stop_reason` too, such as `end_turn`."""
    return row.get("stop_reason") in list(StopReason)


def _reward(row: Task) -> float | None:
    reward = row.get("reward")
    try:
        return None if reward is None or reward == "" else float(reward)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"an episode's `reward` must be a number, not {reward!r:.60}") from error


def _has_rewards(rows: Iterable[Task]) -> bool:
    """Whether the episodes were scored. `rewards` shows that this was tried, even where every reward failed."""
    finished = (row for row in rows if row.get("stop_reason") == StopReason.DONE or row.get("reward"))
    return any(cell(row, "reward", "rewards") is not None for row in finished if _is_episode(row))


def _is_labelled_false(row: Task) -> bool:
    """Whether a row has KTO's mark for a bad reply. Beside `text`, a label is a class, so 0 is not bad."""
    is_text = cell(row, "text") is not None and cell(row, "completion", "messages") is None
    return not is_text and str(cell(row, *_LABELS)).strip().lower() in ("false", "0", "0.0")
