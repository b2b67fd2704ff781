"""A recipe: the model, the agent, the reward and the tasks, with any settings that differ from the defaults."""

import difflib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle

from agentrl.errors import ConfigError
from agentrl.rewards import Rewards
from agentrl.rollouts.agent_loop import AgentLoop
from agentrl.settings import Settings

BUNDLED = Path(__file__).parent / "recipes"


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """Making one checks it, and loads nothing."""

    model: str
    """A hub name or a folder. With `endpoint`, the name that it serves."""
    tasks: Any = field(default=None, repr=False)
    """Files, a folder, a hub data set, a list or iterable of dicts, or `Source`s. `sft` with `data` needs none."""
    agent: Callable[..., Any] = field(default_factory=AgentLoop)
    """An `AgentLoop`, or any function of `(session, task)`, which may return a reward. A plain one gets a thread."""
    reward: Any = None
    """A function of `(trajectory, task)`, or several. Optional when the env or the agent gives the reward."""
    eval_tasks: Any = field(default=None, repr=False)
    """Held-out tasks. Of a data set or folder with splits, the validation or test split."""
    chat_template: str | None = None
    """Jinja text, in place of the model's own."""
    template_kwargs: Mapping[str, Any] | None = None
    """Variables for the template, such as `{"enable_thinking": False}`."""
    response_format: Any = None
    """How to read tool calls, where the template's way is not recognised."""
    processor_kwargs: Mapping[str, Any] | None = None
    """For loading the tokenizer or processor, such as `{"do_image_splitting": False}`."""

    data: Any = field(default=None, repr=False)
    """Conversations or texts to imitate, given as tasks are, or as a run folder. `sft` falls back on `tasks`."""
    eval_data: Any = field(default=None, repr=False)
    """Held-out ones, for `eval_loss`."""
    keep_episode: Callable[..., Any] | None = None
    """From a stored episode, as the dict that an export holds, to whether it is imitated. By default, if it passed."""
    advantage: Callable[..., Any] | None = None
    """From a group's rewards to its advantages."""
    loss: Callable[..., Any] | None = None
    """From `Tokens` to the loss of each."""
    keep_group: Callable[..., Any] | None = None
    """From a group's rewards to whether it is trained on. If not, another group takes its place."""
    replay_sampler: Callable[..., Any] | None = None
    """From `(candidates, count, rng)` to the groups to replay, and metrics."""
    backend: Callable[..., Any] | None = None
    """From `(model, settings)` to a `Backend`."""
    on_metrics: Callable[..., Any] | None = None
    """Gets each row of metrics.jsonl, in order, while training goes on. If it fails, the run warns and continues."""
    import_folders: tuple[Path, ...] = field(default=(), repr=False)
    """`load` puts a recipe file's folder here. While the recipe runs, it can import its neighbours, as a script can."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.model, str | os.PathLike) or not str(self.model):
            raise ConfigError(f"model must be a hub name or a folder, not {self.model!r:.80}")
        object.__setattr__(self, "model", os.path.expanduser(self.model))  # noqa: PTH111 (a hub name is not a path)
        check_agent(self.agent)
        Rewards.of(self.reward)

    @property
    def settings(self) -> Settings:
        """The settings alone, which unlike a recipe can go to any process."""
        return Settings(**{spec.name: vars(self)[spec.name] for spec in Settings.declared()})

    @classmethod
    def load(cls, name: str | os.PathLike[str]) -> "Recipe":
        """A bundled recipe by name, or a Python file that defines `recipe`."""
        bundled = {path.stem: path for path in BUNDLED.glob("[!_]*.py")}
        path = bundled.get(str(name), Path(name))
        if path.suffix != ".py" or not path.is_file():
            raise ConfigError(f"{name} is neither a .py file nor a bundled recipe ({', '.join(sorted(bundled))})")
        folders = () if path in bundled.values() else (path.resolve().parent,)
        try:
            with importing_from(folders):
                recipe = vars(_execute(path)).get("recipe")
        except Exception as error:
            lines = [
                frame.lineno
                for frame in traceback.extract_tb(error.__traceback__)
                if Path(frame.filename) == path.absolute()
            ]
            where = f"{path}, line {lines[-1]}" if lines else str(path)
            cause = error if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
            if unknown := re.match(r"Recipe\.__init__\(\) got an unexpected keyword argument '(\w+)'", str(error)):
                cause = _no_such_field(unknown[1])
            raise ConfigError(f"{where}: {cause}") from error
        if not isinstance(recipe, Recipe):
            raise ConfigError(f"{path} must define `recipe = Recipe(...)`")
        return replace(recipe, import_folders=(*folders, *recipe.import_folders))

    def override(self, **changes: Any) -> Self:
        for name in changes.keys() - {spec.name for spec in fields(self)}:
            raise ConfigError(_no_such_field(name))
        return replace(self, **changes)


def _no_such_field(name: str) -> str:
    """The error for an unknown field, with what was probably meant."""
    if name in inspect.signature(AgentLoop).parameters:
        hint = f"give it to the agent, as in agent=AgentLoop({name}=...)"
    elif close := difflib.get_close_matches(name, [spec.name for spec in fields(Recipe)], 1):
        hint = f"did you mean {close[0]}?"
    else:
        hint = "`agentrl train --help` lists the settings"
    return f"a recipe has no field {name}; {hint}"


@contextmanager
def importing_from(folders: Sequence[Path]) -> Iterator[None]:
    """Put some folders first on `sys.path`, within the block."""
    with ExitStack() as stack:
        for folder in map(str, reversed(folders)):
            sys.path.insert(0, folder)
            stack.callback(sys.path.remove, folder)
        yield


def _execute(path: Path) -> ModuleType:
    """As a module that other processes cannot import, so what it defines travels to them by value."""
    spec = importlib.util.spec_from_file_location(f"agentrl_recipe_{path.stem}", path.absolute())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)
    # Compiled afresh: cached bytecode would miss an edit made within the same second.
    exec(compile(path.read_bytes(), path.absolute(), "exec"), vars(module))
    return module


def check_agent(agent: Any) -> None:
    if not callable(agent) or isinstance(agent, type):
        raise ConfigError(f"agent must be an AgentLoop(...) or a function of (session, task), not {agent!r:.80}")
