"""Reading a task folder in Harbor's format, without Harbor: only tasks that need an image need the package."""

import json
import math
import re
import statistics
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pydantic
from pydantic import BaseModel, Field, PositiveFloat

from agentrl.errors import TaskError

_PARTS = ("task.toml", "instruction.md", "tests/test.sh", "solution/solve.sh", "environment/Dockerfile")
_IMAGE_FILES = ("Dockerfile", "docker-compose.yaml", "docker-compose.yml", "singularity-compose.yaml")
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_SIZE = r"(?i)^\s*(\d+(?:\.\d+)?)\s*([KMG])i?B?\s*$"
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}
_MAX_TEXT_BYTES = 2**20


class EnvironmentSection(BaseModel):
    """The keys of task.toml that matter here. Others are ignored."""

    docker_image: str | None = None
    os: str = "linux"
    gpus: int | None = None
    mcp_servers: list[Any] = []
    workdir: str | None = Field(default=None, pattern="^/")
    env: dict[str, str] = {}
    cpus: PositiveFloat | None = Field(default=None, allow_inf_nan=False)
    memory_mb: PositiveFloat | None = Field(default=None, allow_inf_nan=False)
    storage_mb: PositiveFloat | None = Field(default=None, allow_inf_nan=False)
    # Older tasks write these as "2G".
    memory: str | None = Field(default=None, pattern=_SIZE)
    storage: str | None = Field(default=None, pattern=_SIZE)


class VerifierSection(BaseModel):
    timeout_sec: PositiveFloat = 600.0
    env: dict[str, str] = {}
    environment: EnvironmentSection | None = None


class TaskToml(BaseModel):
    environment: EnvironmentSection = EnvironmentSection()
    verifier: VerifierSection = VerifierSection()
    steps: list[Any] | None = None


@dataclass(frozen=True)
class HarborTask:
    folder: Path
    instruction: str
    config: TaskToml

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises TaskError, which says what is wrong with the folder."""
        try:
            config = TaskToml.model_validate(tomllib.loads(_text(folder / "task.toml")))
        except tomllib.TOMLDecodeError as error:
            raise TaskError(f"task.toml is not TOML: {error}") from error
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise TaskError(f"task.toml's {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from error
        if config.steps:
            raise TaskError("tasks with several steps are not supported")
        if config.environment.os.lower() != "linux" or config.environment.mcp_servers:
            raise TaskError("tasks for Windows, or with MCP servers, are not supported")
        task = cls(folder, _CANARY.sub("", _text(folder / "instruction.md")).strip(), config)
        if not task.instruction:
            raise TaskError("instruction.md is empty")
        if not (task.tests / "test.sh").is_file() and not task._has_verifier_image:
            raise TaskError("tests/test.sh is missing")
        if not (task.tests / "test.sh").resolve().is_relative_to(task.tests.resolve()):
            raise TaskError("tests/test.sh is a link that leads out of tests/, the only folder that the tests get")
        if task.files and any(each.resolve().is_relative_to(task.files) for each in (task.tests, folder / "solution")):
            raise TaskError("environment/ holds the tests or the solution, which the policy must not see")
        return task

    @property
    def tests(self) -> Path:
        return self.folder / "tests"

    @property
    def files(self) -> Path | None:
        """What the working folder starts with, as in Harbor when there is nothing to build."""
        environment = self.folder / "environment"
        return environment.resolve() if environment.is_dir() else None

    @property
    def needs_image(self) -> bool:
        has_recipe = any((self.folder / "environment" / name).exists() for name in _IMAGE_FILES)
        environment = self.config.environment
        return has_recipe or bool(environment.docker_image or environment.gpus) or self._has_verifier_image

    @property
    def _has_verifier_image(self) -> bool:
        own = self.config.verifier.environment
        return bool(own and own.docker_image) or (self.tests / "Dockerfile").exists()

    @property
    def memory_mb(self) -> float | None:
        return self.config.environment.memory_mb or _megabytes(self.config.environment.memory)

    @property
    def storage_mb(self) -> float | None:
        return self.config.environment.storage_mb or _megabytes(self.config.environment.storage)

    def reward_in(self, reports: Mapping[str, bytes]) -> float | None:
        """The reward in the files that the tests wrote, or None if there is no valid one."""
        if len(reports) > 1:  # Harbor prefers the JSON. If the tests never name that, the code under test wrote it.
            scripts = (each for each in self.tests.rglob("*") if each.is_file())
            named = any(b"reward.json" in _start_of(each) for each in scripts)
            chosen = "reward.json" if named else "reward.txt"
            reports = {chosen: reports[chosen]}
        try:
            if "reward.json" in reports:
                return one_reward(json.loads(reports["reward.json"]))
            return one_reward(float(reports["reward.txt"]))
        except (KeyError, ValueError, RecursionError):
            return None


def one_reward(value: Any) -> float | None:
    """A number; or of several by name, the one called `reward`, or else their mean."""
    values = [value]
    if isinstance(value, dict):
        values = [value["reward"]] if "reward" in value else list(value.values())
    try:
        mean = statistics.fmean(values)
    except (TypeError, ValueError, OverflowError):
        return None
    return mean if math.isfinite(mean) else None


def task_folders(folder: Path, seen: frozenset[Path] = frozenset()) -> list[Path]:
    """The tasks at any depth. A folder beside tasks that holds none is listed too, so that it gets reported."""
    if any((folder / part).exists() for part in _PARTS):
        return [folder]
    if (real := folder.resolve()) in seen:  # a link that leads back
        return []
    children = sorted(each for each in folder.iterdir() if each.is_dir() and not each.name.startswith((".", "__")))
    found = {child: task_folders(child, seen | {real}) for child in children}
    has_tasks = any(tasks == [child] for child, tasks in found.items())
    return [task for child, tasks in found.items() for task in tasks or ([child] if has_tasks else [])]


def resolved(variables: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """Fill in `${NAME}` and `${NAME:-default}`. Only from what the user has `given`: a task must not read our keys."""
    values = dict(variables)
    for name, text in variables.items():
        if match := _VARIABLE.fullmatch(text):
            value = given.get(match[1], match[2])
            if value is None:
                raise TaskError(f"it needs the variable {match[1]}: give it with partial(HarborEnv, env=...)")
            values[name] = value
    return values


def _text(path: Path) -> str:
    if not path.is_file():
        raise TaskError(f"{path.name} is missing")
    try:
        if path.stat().st_size > _MAX_TEXT_BYTES:
            raise TaskError(f"{path.name} is larger than 1 MB")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise TaskError(f"{path.name} cannot be read: {error}") from error


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_TEXT_BYTES)


def _megabytes(size: str | None) -> float | None:
    match = re.match(_SIZE, size or "")
    return float(match[1]) * _MEGABYTES[match[2].upper()] if match else None
