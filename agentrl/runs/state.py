"""What a checkpoint holds besides the backend's own files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(kw_only=True)
class TrainerState:
    """A run after some step. Task order and seeds follow from the cursor, so there is no other random state."""

    step: int = 0
    cursor: int = 0
    """The position of the next task."""
    overtaken: list[int] = field(default_factory=list)
    """The positions before it that are still to be trained, since quicker groups went first."""
    task_rests: dict[str, Sequence[int]] = field(default_factory=dict)
    """What `max_task_rest` knows of the tasks that gave no signal."""
    kl_coef: float | None = None
    """The coefficient that this step used."""
    kl: float | None = None
    """The KL that it measured."""
    evaluated: bool = False
    lowest_eval_reward: float | None = None
    """Of an episode that did not fail, in any evaluation so far."""
    metrics: dict[str, Any] = field(default_factory=lambda: {"step": 0})
    """This step's row of metrics.jsonl. It is only for showing."""

    @classmethod
    def from_metrics(cls, step: int, cursor: int, metrics: dict[str, Any]) -> Self:
        """Rebuild the state from an older checkpoint, which kept the rest of it in the row of metrics."""
        state = cls(step=step, cursor=cursor, kl_coef=metrics.get("kl_coef"), kl=metrics.get("kl"), metrics=metrics)
        state.add_evaluation(metrics)
        return state

    def add_evaluation(self, row: Mapping[str, Any]) -> None:
        """Take over the evaluation in a row of metrics, if it has one."""
        if "eval_seconds" in row:
            self.evaluated = True
            self.lowest_eval_reward = row.get("eval_lowest_reward", self.lowest_eval_reward)
            self.metrics |= {name: value for name, value in row.items() if name.startswith("eval_")}
