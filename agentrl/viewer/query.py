"""Which episodes a URL asks for, and in what order."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from agentrl.errors import ConfigError
from agentrl.store.catalog import Entry
from agentrl.trajectory import StopReason

COLUMNS = {
    "step": "Step",
    "reward": "Reward",
    "stop_reason": "Stop",
    "turns": "Turns",
    "sampled_tokens": "Sampled",
    "tool_errors": "Tool errors",
}
CHOICES = {
    "stop": [reason.value for reason in StopReason],
    "errors": ["yes", "no"],
    "sort": [sign + name for name in COLUMNS for sign in ("", "-")],
}
MAX_CHARACTERS = 1000


@dataclass(frozen=True, kw_only=True)
class Query:
    """Each field is as it was typed. An empty one lets everything through."""

    step: str = ""
    reward: str = ""
    role: str = ""
    stop: str = ""
    errors: str = ""
    text: str = ""
    sort: str = ""

    @classmethod
    def of(cls, parameters: Mapping[str, str]) -> Self:
        return cls(**{spec.name: parameters.get(spec.name, "").strip() for spec in fields(cls)})

    def filtered(self, entries: Iterable[Entry]) -> list[Entry]:
        """Apply every filter but the text, which needs the files. Raises ConfigError if a field makes no sense."""
        for name, value in vars(self).items():
            if len(value) > MAX_CHARACTERS:
                raise ConfigError(f"{name} takes at most {MAX_CHARACTERS:,} characters")
            if value and value not in CHOICES.get(name, [value]):
                raise ConfigError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}")
        for name, value in (("step", self.step), ("reward", self.reward)):
            if value:
                entries = _within(entries, name, value)
        if self.role:
            entries = [entry for entry in entries if entry.tags.get("role", "").strip() == self.role]
        if self.stop:
            entries = [entry for entry in entries if entry.tags.get("stop_reason") == self.stop]
        if self.errors:
            entries = [entry for entry in entries if bool(entry.tags.get("tool_errors")) == (self.errors == "yes")]
        return list(entries)

    def sorted(self, entries: list[Entry]) -> list[Entry]:
        """Ties keep their order, and episodes without the value come last either way."""
        if not (name := self.sort.removeprefix("-")):
            return entries
        known = [entry for entry in entries if entry.tags.get(name) is not None]
        known.sort(key=lambda entry: entry.tags[name], reverse=name != self.sort)
        return known + [entry for entry in entries if entry.tags.get(name) is None]


def newest_first(entries: Iterable[Entry]) -> list[Entry]:
    """By step, those that await one first. Then by when a served session ended, or by group in launch order."""

    def age(entry: Entry) -> tuple[Any, ...]:
        tags = entry.tags
        group = tags.get("group", "")
        episode = entry.key.removesuffix(f"/{tags.get('role')}")
        step = tags.get("taken", tags.get("step"))
        return math.inf if step is None else step, tags.get("ended", 0), len(group), group, -len(episode)

    return sorted(sorted(entries, key=lambda entry: entry.key), key=age, reverse=True)


def _within(entries: Iterable[Entry], name: str, text: str) -> list[Entry]:
    if text.lower() == "none":
        return [entry for entry in entries if entry.tags.get(name) is None]
    first, dots, last = text.partition("..")
    try:
        low = float(first or "-inf")
        high = float(last or "inf") if dots else low
    except ValueError:
        raise ConfigError(f"{name} must be a number, a range such as 0..1, 2.. or ..2, or none; not {text!r}") from None
    # The table shows four digits, and typing those should find the row.
    return [
        entry
        for entry in entries
        if (value := entry.tags.get(name)) is not None
        and (low <= value <= high or (name == "reward" and not dots and float(f"{value:.4g}") == low))
    ]
