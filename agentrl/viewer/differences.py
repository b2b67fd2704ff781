"""The settings, code and models in which some runs differ."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from agentrl.runs.changes import changes

UNKNOWN = "not recorded"


def differences(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """For each thing that differs, its value in each run. Code and models are lettered: one letter, one version."""
    found = {}
    for name in dict.fromkeys(name for run in runs for name in run if name not in ("command", "weights")):
        versions: list[Mapping[str, Any]] = []
        cells = []
        for run in runs:
            if name not in run:
                cells.append(UNKNOWN)
                continue
            own = {name: run[name], "weights": run.get("weights", {})}
            at = next((at for at, version in enumerate(versions) if not changes(version, own)), len(versions))
            versions[at : at + 1] = versions[at : at + 1] or [own]
            letter = ascii_uppercase[at] if at < len(ascii_uppercase) else str(at + 1)
            if isinstance(run[name], dict):
                cells.append(f"version {letter}")
            else:
                cells.append(f"{letter}: {run[name]}" if name in own["weights"] else str(run[name]))
        if len(versions) > 1:
            found[name] = cells
    return found
