"""A private file system and a lasting shell for each episode.

`workspace_handle` is one episode's workspace. A process in `keeper/` owns it, within the walls of `workspace_jail`.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from agentrl.errors import ConfigError, OutageError, TaskError
from agentrl.messages import Task
from agentrl.tools import sandbox_jail, workspace_jail
from agentrl.tools.context import ToolContext
from agentrl.tools.definition import MAX_OUTPUT, Tool, tool
from agentrl.tools.holdings import Holdings
from agentrl.tools.workspace_handle import Location, OpenWorkspace, WorkspacePlan, path_in
from agentrl.trajectory import Trajectory

T = TypeVar("T")
PerTask: TypeAlias = T | Callable[[Task], T | None] | None


class Workspace:
    """Gives the tool `bash(command)`. Each episode gets its own files, shell and processes.

    The first four arguments may each be a function of the task.

    Args:
        files: Text or bytes by path, to start with. By default the task's `files`, if that is a dict.
        folder: A folder of this machine, to start `workdir` from. It is never changed.
        image: An unpacked image, to start the whole file system from. By default, the machine's programs, read-only.
        setup: A command that runs before the episode.
        workdir: Where the shell starts, and where relative paths lead.
        env: Environment variables. None of ours is passed on.
        read_only: More files and folders of this machine to show, at the same paths.
        network: Share the machine's network, its loopback included.
        timeout: Seconds for one command.
        memory_mb: For a shell's processes together.
        disk_mb: For all that is written. It is held in memory.
        processes: Processes and threads at once, the shell included.
        cpus: The cores that it may use.
        concurrency: Calls of the tool at once, over all the episodes of a worker.
    """

    def __init__(
        self,
        *,
        files: PerTask[Mapping[str, str | bytes]] = None,
        folder: PerTask[Location] = None,
        image: PerTask[Location] = None,
        setup: PerTask[str] = None,
        workdir: str = "/app",
        env: Mapping[str, str] | None = None,
        read_only: Iterable[Location] = (),
        network: bool = False,
        timeout: float = 60.0,
        memory_mb: int = 2048,
        disk_mb: int = 1024,
        processes: int = 256,
        cpus: int = 1,
        max_output: int = MAX_OUTPUT,
        concurrency: int | None = None,
    ) -> None:
        for name, value, least in (
            ("memory_mb", memory_mb, 16),
            ("disk_mb", disk_mb, 1),
            ("processes", processes, 2),
            ("cpus", cpus, 1),
        ):
            if not (isinstance(value, int | float) and least <= value < math.inf):
                raise ConfigError(f"a workspace's {name} must be a number, at least {least}, not {value!r}")
        if not str(workdir).startswith("/"):
            raise ConfigError(f"a workspace's workdir must be an absolute path, not {workdir!r}")
        if isinstance(read_only, str | os.PathLike):
            raise ConfigError(f"read_only must be a list of paths, not {read_only!r}")
        self.files = files
        self.folder = folder
        self.image = image
        self.setup = setup
        self.workdir = os.path.normpath(workdir)
        self.env = dict(env or {})
        self.read_only = [str(Path(path).absolute()) for path in read_only]
        self.network = network
        self.timeout = timeout
        self.memory_mb = memory_mb
        self.disk_mb = disk_mb
        self.processes = processes
        self.cpus = cpus
        self.max_output = max_output
        bash = tool(self._bash, name="bash", timeout=timeout, max_output=max_output, concurrency=concurrency)
        self._tool = dataclasses.replace(bash, own_timeout=True)
        self._check_fixed_settings()

    async def list_tools(self) -> list[Tool]:
        """Starts the current episode's workspace, so that a task that cannot start is skipped before any reply."""
        await check_sandbox()
        if holdings := Holdings.current():
            await (self._own(holdings) or self._open(holdings.task, holdings)).ready()
        return [self._tool]

    async def aclose(self) -> None:
        """Workspaces end with their episodes, so none is left."""

    def open(self, task: Task | None = None) -> OpenWorkspace:
        """A new workspace for a task, for `with` or `async with`. In an episode, it ends with that at the latest."""
        return self._open(task or {}, Holdings.current())

    def of(self, episode: Trajectory | ToolContext) -> OpenWorkspace:
        """An episode's workspace: for a reward, by its trajectory, and for another tool, by its context."""
        if isinstance(episode, Trajectory):
            return self._held_by(Holdings.of(episode))
        if self not in episode.state:
            if holdings := Holdings.current():
                episode.state[self] = self._held_by(holdings)
            else:
                episode.state[self] = opened = self.open(episode.task)
                episode.on_close(opened.aclose)
        return episode.state[self]

    def shows(self, path: Path) -> bool:
        """Whether a path of this machine is among the programs or `read_only` folders that every episode can read."""
        system: dict[str, str] = {} if self.image else workspace_jail.system_layout(network=self.network).shown
        return any(path.resolve().is_relative_to(Path(each).resolve()) for each in (*system.values(), *self.read_only))

    async def _bash(self, command: str, context: ToolContext) -> str:
        """Run a command in a persistent bash shell."""
        return await self.of(context).abash(command)

    def _open(self, task: Task, holdings: Holdings | None) -> OpenWorkspace:
        opened = OpenWorkspace(self._plan(task), is_held=holdings is not None)
        if holdings:
            holdings.items.append((self, opened))
        return opened

    def _held_by(self, holdings: Holdings) -> OpenWorkspace:
        """The episode's workspace. If the episode opened none, a new one as it would have started."""
        # On a Ray worker, a reward may have another copy of this object than the agent has.
        return self._own(holdings) or last_opened(holdings) or self._open(holdings.task, holdings)

    def _own(self, holdings: Holdings) -> OpenWorkspace | None:
        """The last one that this object opened in the episode."""
        own = [item for owner, item in holdings.items if owner is self and isinstance(item, OpenWorkspace)]
        return own[-1] if own else None

    def _plan(self, task: Task) -> WorkspacePlan:
        def for_task(setting: Any) -> Any:
            return setting(task) if callable(setting) else setting

        files = for_task(self.files)
        if self.files is None and isinstance(task.get("files"), Mapping):
            files = task["files"]
        return WorkspacePlan(
            image=_folder("image", for_task(self.image)),
            folder=_folder("folder", for_task(self.folder)),
            files=_contents(files or {}, self.workdir),
            setup=for_task(self.setup),
            read_only=self.read_only,
            workdir=self.workdir,
            env=self.env,
            network=self.network,
            timeout=float(self.timeout),
            memory_bytes=int(self.memory_mb * 2**20),
            disk_bytes=int(self.disk_mb * 2**20),
            processes=int(self.processes),
            cpus=math.ceil(self.cpus),
            max_output=self.max_output,
        )

    def _check_fixed_settings(self) -> None:
        """A fault in one of these would spoil every task."""
        if missing := [path for path in self.read_only if not Path(path).exists()]:
            raise ConfigError(f"a workspace's read_only path {missing[0]} does not exist")
        try:
            workspace_jail.variable_arguments(self.env)
            _folder("image", None if callable(self.image) else self.image)
            _folder("folder", None if callable(self.folder) else self.folder)
            _contents({} if callable(self.files) else self.files or {}, self.workdir)
        except TaskError as error:
            raise ConfigError(str(error)) from error


def last_opened(holdings: Holdings) -> OpenWorkspace | None:
    return next((item for _, item in reversed(holdings.items) if isinstance(item, OpenWorkspace)), None)


_has_started = False


async def check_sandbox() -> None:
    """Refuse, before any episode, on a machine where no workspace can start."""
    global _has_started
    sandbox_jail.bubblewrap()
    if not _has_started:
        try:
            async with Workspace()._open({}, None):
                _has_started = True
        except (OutageError, TaskError) as error:
            raise ConfigError(str(error)) from error


def _folder(name: str, path: Location | None) -> str | None:
    if path is None:
        return None
    folder = Path(path).expanduser().resolve()
    if not folder.is_dir():
        raise TaskError(f"a workspace's {name} must be a folder, and {path} is not")
    if name == "image" and not any(os.path.lexists(folder / each) for each in ("bin/bash", "usr/bin/bash")):
        raise TaskError(f"a workspace's image must be an unpacked file system with bash, and {path} has no bin/bash")
    return str(folder)


def _contents(files: Any, workdir: str) -> dict[str, bytes]:
    """Files by their absolute paths. None stands for no file, as in a table whose rows have different ones."""
    if not isinstance(files, Mapping):
        raise TaskError(f"a workspace's files must be a dict of text by path, not {files!r:.80}")
    contents = {}
    for path, content in files.items():
        if not isinstance(path, str | os.PathLike) or not isinstance(content, str | bytes | None):
            raise TaskError(f"a workspace's files must be text or bytes by path, not {path!r:.80}: {content!r:.80}")
        if content is not None:
            contents[path_in(workdir, path)] = content.encode(errors="replace") if isinstance(content, str) else content
    return contents
