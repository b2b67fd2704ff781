"""How often each task was solved, in each stretch of a run."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from agentrl.rollouts.outcomes import Outcome
from agentrl.store.catalog import Entry
from agentrl.viewer.query import task_of
from agentrl.viewer.verdicts import outcome_in, step_of

MAX_PERIODS = 10


@dataclass(slots=True)
class TaskRecord:
    newest: Entry
    results: dict[int | None, list[bool]] = field(default_factory=dict)
    """Whether each episode solved it, by period. None is for those that no step has taken."""

    @property
    def episodes(self) -> int:
        return sum(map(len, self.results.values()))

    @property
    def rate(self) -> float:
        return sum(map(sum, self.results.values())) / self.episodes

    @property
    def change(self) -> float | None:
        """From its first period to its last."""
        periods = sorted(period for period in self.results if period is not None)
        rates = [sum(self.results[period]) / len(self.results[period]) for period in periods]
        return rates[-1] - rates[0] if len(rates) > 1 else None


TASK_ORDERS: dict[str, Callable[[TaskRecord], float]] = {
    "rate": lambda task: task.rate,
    "change": lambda task: task.change or 0.0,
    "episodes": lambda task: task.episodes,
}


def periods_of(entries: Iterable[Entry]) -> list[list[int]]:
    """The steps that have episodes, in runs of equal length."""
    steps = sorted(step for step in {step_of(entry.tags) for entry in entries} if step is not None)
    size = math.ceil(len(steps) / MAX_PERIODS) or 1
    return [steps[start : start + size] for start in range(0, len(steps), size)]


def task_records(entries: Iterable[Entry], periods: Sequence[list[int]], pass_reward: float) -> dict[str, TaskRecord]:
    """By task, from the newest entry on. An episode without a reward counts neither way, nor does a branch."""
    period_of: dict[int | None, int] = {step: at for at, steps in enumerate(periods) for step in steps}
    tasks: dict[str, TaskRecord] = {}
    for entry in entries:
        tags = entry.tags
        if (reward := tags.get("reward")) is not None and "parent" not in tags:
            if (name := task_of(tags)) not in tasks:
                tasks[name] = TaskRecord(entry)
            solved = reward >= pass_reward and outcome_in(tags) == Outcome.FINISHED
            tasks[name].results.setdefault(period_of.get(step_of(tags)), []).append(solved)
    return tasks
