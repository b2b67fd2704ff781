"""Finding a task's reference answer, and the reward that compares with it letter for letter."""

import contextlib
import json
from decimal import Decimal, InvalidOperation
from typing import Any
from unicodedata import normalize

from agentrl.errors import TaskError
from agentrl.messages import ANSWER_COLUMNS, Task
from agentrl.trajectory import Trajectory


def reference_answer(task: Task, column: str | None = None) -> Any:
    """The value in `column`, or verl's `reward_model.ground_truth`, or that in a usual column, or None."""
    if column is not None:
        return task.get(column)
    verl = task.get("reward_model")
    if isinstance(verl, str):  # a CSV cell, whose numbers stay as typed like those of any other
        with contextlib.suppress(ValueError):
            verl = json.loads(verl, parse_int=str, parse_float=str)
    if isinstance(verl, dict) and (truth := verl.get("ground_truth")) is not None:
        return truth.get("target", truth) if isinstance(truth, dict) else truth
    columns = {str(key).strip().lower(): value for key, value in task.items() if value is not None}
    return next((columns[name] for name in ANSWER_COLUMNS if name in columns), None)


def accepted_answers(task: Task, column: str | None) -> list[Any]:
    """The reference answer, or each of a list of texts. Without one, no score would mean anything."""
    reference = reference_answer(task, column)
    if reference is None:
        raise TaskError(f"the task has no {column or ' or '.join(ANSWER_COLUMNS)}; its keys are {list(task)}")
    several = isinstance(reference, list | tuple) and all(isinstance(answer, str) for answer in reference)
    if not several and not isinstance(reference, str | int | float | Decimal):
        raise TaskError(f"the task's answer must be text, a number or a list of texts, not {reference!r:.80}")
    answers = [answer for answer in (reference if several else [reference]) if str(answer).strip() and answer == answer]
    if not answers:
        raise TaskError("the task's answer is empty")
    return answers


def exact_match(trajectory: Trajectory, task: Task, *, column: str | None = None) -> float:
    """1 if the final answer is the reference, apart from white space at its ends, and otherwise 0."""
    answers = accepted_answers(task, column)
    given = trajectory.final_answer
    return float(given is not None and any(_same(given, answer) for answer in answers))


def _same(given: str, answer: Any) -> bool:
    if isinstance(answer, bool):
        return given.lower() == str(answer).lower()
    # A number has no one spelling: Parquet turns 72 into 72.0 beside a 0.5. But Decimal would read `1_0` as 10.
    if not isinstance(answer, str) and "_" not in given:
        with contextlib.suppress(InvalidOperation):
            return Decimal(given) == Decimal(str(answer))
    return normalize("NFC", given) == normalize("NFC", str(answer).strip())
