"""How the identity of a command differs from the one that a run recorded. What only one side knows is not compared."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_MODELS = ("model", "teacher", "reward_model")


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Each difference, in words."""
    found = []
    for name in now:
        if name not in before or name == "weights":
            continue
        if name in _MODELS:
            found.append(_model_change(name, before, now))
        elif isinstance(before[name], dict):
            found.append(_hash_change(name, before[name], now[name]))
        elif before[name] != now[name]:
            found.append(f"{name} was {before[name]!r} and is now {now[name]!r}")
    return [change for change in found if change]


def _model_change(name: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Where both sides know a model's content, its path does not matter."""
    old = before.get("weights", {}).get(name, {})
    new = now.get("weights", {}).get(name, {})
    if differing := _differing(old, new):
        hint = f" (the run began with revision {old['revision']})" if "revision" in differing else ""
        return f"the files of its {name}, {now[name]}, are not those that it began with{hint}"
    if old.keys() & new.keys() or before[name] == now[name]:
        return None
    # Release 0.1.0 recorded only the path. A folder of that name which is no longer there has been moved.
    was = Path(before[name] or "")
    if not old and new and was.is_absolute() and not os.path.lexists(was) and was.name == Path(now[name]).name:
        return None
    return f"{name} was {before[name]!r} and is now {now[name]!r}"


def _hash_change(name: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    if "places" in before and "places" in now:
        places = _differing(before["places"], now["places"])
        return f"its {name} changed, at {', '.join(places[:3])}" if places else None
    return f"its {name} changed" if _differing(before, now) else None


def _differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [key for key in now if key in before and before[key] != now[key]]
