"""Which episodes a URL asks for, and in what order."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from operator import methodcaller
from typing import Any, Self

from agentrl.errors import ConfigError
from agentrl.render.markup import number
from agentrl.rollouts.outcomes import Outcome
from agentrl.store.catalog import Entry
from agentrl.store.cells import Tags
from agentrl.trajectory import StopReason
from agentrl.viewer.verdicts import outcome_in, step_of

COLUMNS = {
    "step": "Step",
    "reward": "Reward",
    "outcome": "Outcome",
    "stop_reason": "Stop",
    "turns": "Turns",
    "sampled_tokens": "Sampled",
    "tool_errors": "Tool errors",
}
CHOICES = {
    "outcome": [outcome.value for outcome in Outcome],
    "stop": [reason.value for reason in StopReason],
    "errors": ["yes", "no"],
    "sort": [sign + name for name in COLUMNS for sign in ("", "-")],
}
MAX_CHARACTERS = 1000
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def task_of(tags: Tags) -> str:
    """A served session has no task's id, so its group stands for its task."""
    return tags.get("task_id") or tags.get("group", "")


def _own_tokens(tags: Tags) -> int | None:
    """As in the metrics, those that a branch took from its parent were not sampled again."""
    return tags["sampled_tokens"] - tags["shared_tokens"] if "shared_tokens" in tags else tags.get("sampled_tokens")


def reader_of(column: str) -> Callable[[Tags], Any]:
    """A function from an episode's tags to its value in a column."""
    derived = {"step": step_of, "outcome": outcome_in, "sampled_tokens": _own_tokens}
    return derived.get(column) or methodcaller("get", column)


@dataclass(frozen=True, kw_only=True)
class Query:
    """Each field is as it was typed. An empty one lets everything through."""

    step: str = ""
    reward: str = ""
    role: str = ""
    task: str = ""
    outcome: str = ""
    stop: str = ""
    errors: str = ""
    text: str = ""
    sort: str = ""

    @classmethod
    def of(cls, parameters: Mapping[str, str]) -> Self:
        """The spaces around a text count, so that ` 12 ` does not find 120."""
        given = {spec.name: parameters.get(spec.name, "") for spec in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value.strip()})

    @property
    def is_narrowed(self) -> bool:
        return self != type(self)(sort=self.sort)

    def filtered(self, entries: list[Entry]) -> list[Entry]:
        """Apply every filter but the text, which needs the files. Raises ConfigError if a field makes no sense."""
        for name, value in vars(self).items():
            if len(value) > MAX_CHARACTERS:
                raise ConfigError(f"{name} takes at most {MAX_CHARACTERS:,} characters")
            if value and value not in CHOICES.get(name, [value]):
                raise ConfigError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}")
        for name, value in (("step", self.step), ("reward", self.reward)):
            if value:
                read, admits = reader_of(name), range_test(name, value)
                entries = [entry for entry in entries if admits(read(entry.tags))]
        for read, value in (
            (reader_of("role"), self.role),
            (task_of, self.task),
            (outcome_in, self.outcome),
            (reader_of("stop_reason"), self.stop),
            (lambda tags: "yes" if tags.get("tool_errors") else "no", self.errors),
        ):
            if value:
                entries = [entry for entry in entries if read(entry.tags) == value]
        return entries

    def sorted(self, entries: list[Entry]) -> list[Entry]:
        """Ties keep their order, and episodes without the value come last either way."""
        if not (name := self.sort.removeprefix("-")):
            return entries
        read = reader_of(name)
        known = [entry for entry in entries if read(entry.tags) is not None]
        known.sort(key=lambda entry: read(entry.tags), reverse=name != self.sort)
        return known + [entry for entry in entries if read(entry.tags) is None]


def newest_first(entries: Iterable[Entry]) -> list[Entry]:
    """By step, those that await one first. Then by when a served session ended, or by group in launch order."""

    def age(entry: Entry) -> tuple[Any, ...]:
        tags = entry.tags
        group = tags.get("group", "")
        episode = entry.key.removesuffix(f"/{tags.get('role')}")
        step = step_of(tags)
        return math.inf if step is None else step, tags.get("ended", 0), len(group), group, -len(episode)

    return sorted(sorted(entries, key=lambda entry: entry.key), key=age, reverse=True)


def range_test(name: str, text: str) -> Callable[[float | None], bool]:
    """Whether a value is in a range such as `3..9`. Numbers may be written as the pages write them."""
    if text.strip().lower() in ("none", number(None)):
        return lambda value: value is None
    first, dots, last = _THOUSANDS_SEPARATOR.sub("", text).replace("\N{MINUS SIGN}", "-").partition("..")
    try:
        low = float(first.strip() or "-inf")
        low, high = sorted([low, float(last.strip() or "inf") if dots else low])
    except ValueError:
        raise ConfigError(f"{name} must be a number, a range such as 0..1, 2.. or ..2, or none; not {text!r}") from None

    def shows_as(value: float, bound: float) -> bool:
        """The table rounds, and typing what it shows should find the row."""
        return math.isclose(value, bound, rel_tol=1e-3) and float(number(value).replace(",", "")) == bound

    return lambda value: value is not None and (low <= value <= high or shows_as(value, low if value < low else high))
