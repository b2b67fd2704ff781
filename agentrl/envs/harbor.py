"""Harbor's task folders, the format of Terminal-Bench and of many SWE sets, as an env."""

import dataclasses
import logging
from contextlib import AsyncExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self

from agentrl.calling import Clock, call
from agentrl.envs.harbor_backend import BackendTrial, check_backend
from agentrl.envs.harbor_task import HarborTask, resolved, task_folders
from agentrl.envs.protocol import Step
from agentrl.errors import ConfigError, TaskError
from agentrl.messages import Message, Task
from agentrl.tools import OpenWorkspace, Workspace, tool
from agentrl.tools.holdings import Holdings
from agentrl.tools.workspace import check_sandbox, last_opened
from agentrl.trajectory import Trajectory

logger = logging.getLogger(__name__)

# A checkout on Windows ends lines with CRLF, which bash cannot read. Only the tests' private copy is changed.
_RUN_TESTS = r"""
find /tests -type f -name '*.sh' -exec sed -i 's/\r$//; 1s/^\xEF\xBB\xBF//' {} +
chmod +x /tests/test.sh && /tests/test.sh
"""
_KILLED = range(129, 193)
"""The exit codes that bash gives for signals."""
_MOST_NAMED = 50


class HarborEnv:
    """Gives the tool `bash(command)`. The task's tests score the episode when the model stops, or its turns run out.

    Args:
        keep_jobs: On Harbor's back ends, leave the policy's background processes running during the tests. Tasks
            that start a server need this, but such a process can read the tests and write the reward.
        options: Those of `Workspace`, which overrule the task's. On a back end, only `timeout` and `max_output` count.
    """

    def __init__(self, *, keep_jobs: bool = False, **options: Any) -> None:
        if "concurrency" in options:
            raise ConfigError("HarborEnv takes no `concurrency`, since each episode has an env of its own")
        try:
            self._defaults = Workspace(**options)
        except TypeError as error:
            raise ConfigError(f"HarborEnv takes the options of Workspace: {error}") from error
        self._keep_jobs = keep_jobs
        self._options = options
        self._stack = AsyncExitStack()
        self._place: OpenWorkspace | BackendTrial | None = None
        bash = tool(self.bash, max_output=self._defaults.max_output)
        self.tools = [dataclasses.replace(bash, own_timeout=True)]

    @staticmethod
    def tasks(folder: str | PathLike[str], *, backend: str | None = "docker") -> list[Task]:
        """The tasks in a folder, at any depth. Malformed ones are left out, with a warning that names them.

        Args:
            backend: Harbor's back end for tasks that need an image: a name, or `module:Class`. None leaves them out.
        """
        root = Path(folder).expanduser().absolute()
        if not root.is_dir():
            raise ConfigError(f"{folder} is not a folder of Harbor tasks")
        folders = task_folders(root)
        rows = []
        faults = []
        for each in folders:
            name = each.name if each == root else each.relative_to(root).as_posix()
            try:
                rows.append(_row(HarborTask.read(each), name, backend))
            except TaskError as error:
                faults.append(f"{name!r} ({error})")
        if not rows:
            raise ConfigError(f"{folder} has no usable Harbor task, of {len(folders)} folders. {_listed(faults)}")
        if faults:
            logger.warning("skipped %d of %d task folders in %s: %s", len(faults), len(folders), root, _listed(faults))
        if backend and (imaged := [repr(row["name"]) for row in rows if "harbor_backend" in row]):
            check_backend(backend, _listed(imaged))
        return rows

    @staticmethod
    def workspace_of(trajectory: Trajectory) -> OpenWorkspace:
        """For a reward: the files that an episode left."""
        if workspace := last_opened(Holdings.of(trajectory)):
            return workspace
        raise ConfigError("this episode had no workspace: a task that needs an image runs on Harbor's back end")

    @property
    def workspace(self) -> OpenWorkspace:
        """After `reset`: where an outside agent's command can run."""
        if not isinstance(self._place, OpenWorkspace):
            raise ConfigError("only a task that needs no image has a workspace, and only after reset")
        return self._place

    async def reset(self, task: Task) -> Any:
        """Start the task. None stands for the row's own prompt, which is the instruction."""
        if "harbor_task" not in task:
            raise ConfigError("HarborEnv needs the tasks that HarborEnv.tasks(folder) gives")
        await self.close()
        with Clock.current().stopped():  # building an image has the task's own time limit
            try:
                self._task = HarborTask.read(Path(task["harbor_task"]))
                await self._start(task)
            except TaskError as error:
                raise TaskError(f"the Harbor task {task['harbor_task']}: {error}") from error
        return None if task.get("prompt") or task.get("messages") else self._task.instruction

    async def bash(self, command: str) -> str:
        """Run a command in a persistent bash shell."""
        assert self._place
        return await self._place.abash(command)

    tools = [tool(bash)]  # noqa: RUF012 (what is known before an episode)

    async def step(self, message: Message) -> Step:
        return Step(reward=await self.score(), done=True)

    async def out_of_turns(self) -> float:
        return await self.score()

    async def score(self) -> float:
        """Run the tests. If they give no reward, it is 0, since the policy may have broken them."""
        with Clock.current().stopped():  # the tests have the task's own time limit
            if isinstance(self._place, BackendTrial):
                reward, output = await self._place.verify(keep_jobs=self._keep_jobs)
            else:
                reward, output = await self._verify_in_workspace()
        if reward is None:
            _warn_once(self._task.folder, output)
        return reward or 0.0

    async def close(self) -> None:
        await self._stack.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _start(self, row: Task) -> None:
        task = self._task
        defaults = self._defaults
        if task.needs_image:
            backend = row.get("harbor_backend") or "docker"
            await call(check_backend, backend, repr(task.folder.name))
            trial = BackendTrial(task.folder, backend, timeout=defaults.timeout, max_output=defaults.max_output)
            self._place = await self._stack.enter_async_context(trial)
            return
        await check_sandbox()
        environment = task.config.environment
        own: dict[str, Any] = {
            "files": {},
            "folder": task.files,
            "workdir": environment.workdir or defaults.workdir,
            "cpus": max(1, environment.cpus or defaults.cpus),
            "memory_mb": max(16, task.memory_mb or defaults.memory_mb),
            "disk_mb": max(1, min(task.storage_mb or defaults.disk_mb, defaults.disk_mb)),  # it is held in memory
        }
        options = own | self._options
        options["env"] = resolved(environment.env, defaults.env) | defaults.env
        workspace = Workspace(**options)
        if workspace.shows(task.tests):
            raise ConfigError(f"the policy could read {task.tests}, since workspaces show a folder that holds it")
        self._test_variables = resolved(task.config.verifier.env, defaults.env)
        self._place = await self._stack.enter_async_context(workspace.open(row))

    async def _verify_in_workspace(self) -> tuple[float | None, str]:
        task = self._task
        timeout = task.config.verifier.timeout_sec
        result = await self.workspace.arun(_RUN_TESTS, tests=task.tests, timeout=timeout, env=self._test_variables)
        if result.timed_out or result.exit_code in _KILLED:  # what they had written may not be their own
            return None, f"they were killed, or took over {timeout:g} s. {result.output}"
        return task.reward_in(result.reports), result.output


def _row(task: HarborTask, name: str, backend: str | None) -> Task:
    row = {"prompt": task.instruction, "name": name, "harbor_task": str(task.folder)}
    if task.needs_image and backend is None:
        raise TaskError("it needs an image")
    return row | {"harbor_backend": backend} if task.needs_image else row


def _listed(items: list[str]) -> str:
    more = [f"and {len(items) - _MOST_NAMED} more"] if len(items) > _MOST_NAMED else []
    return ", ".join([*items[:_MOST_NAMED], *more])


_warned: set[Path] = set()


def _warn_once(folder: Path, output: str) -> None:
    if folder not in _warned:
        _warned.add(folder)
        logger.warning("the tests of %s gave no reward, which counts as 0: %r", folder, output.strip()[-500:])
