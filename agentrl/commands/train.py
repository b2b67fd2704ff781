"""`agentrl.train`."""

import copy
import functools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

from agentrl.chat import ChatFormat
from agentrl.commands.build import Runtime, Setup, chat_format_of, plan
from agentrl.concurrency import run_blocking, uninterrupted
from agentrl.errors import ConfigError
from agentrl.identity.generators import GeneratorRecord
from agentrl.identity.run_identity import former_hashes, identity, with_recorded_defaults
from agentrl.recipe import Recipe
from agentrl.rollouts.agent_loop import AgentLoop
from agentrl.rollouts.schedule import Plan, TaskFeed
from agentrl.runs.display import Display
from agentrl.runs.folder import RunFolder
from agentrl.runs.result import Run
from agentrl.runs.sinks import open_sinks
from agentrl.tasks import TaskSet
from agentrl.tasks.overlap import warn_of_overlap
from agentrl.trainers.algorithms import Algorithm
from agentrl.trainers.demonstrations.encoding import SuppliedData
from agentrl.trainers.demonstrations.selection import Selection, open_demonstrations
from agentrl.trainers.evaluation import Evaluator
from agentrl.trainers.frozen.teacher import load_teacher
from agentrl.trainers.guards import Guards
from agentrl.trainers.loop import Feed, NoFeed, Trainer
from agentrl.trainers.replay import informative
from agentrl.trainers.stages import Stages
from agentrl.trajectory import Trajectory


def train(recipe: Recipe, out: str | PathLike[str] | None = None, **overrides: Any) -> Run:
    """Train into the folder `out`, or resume the run that is there. By default, a new folder under `runs/`."""
    return run_blocking(atrain(recipe, out, **overrides))


async def atrain(recipe: Recipe, out: str | PathLike[str] | None = None, **overrides: Any) -> Run:
    recipe = recipe.override(**overrides)
    recipe.check_trainable()
    recipe = with_recorded_defaults(recipe, out)
    training = None if recipe.algorithm == "sft" else plan(recipe, "train", recipe.tasks)
    material = Material.load(recipe)
    async with AsyncExitStack() as stack:
        plans = [*filter(None, [training, material.held_out])]
        setup = await stack.enter_async_context(Setup.load(recipe, plans, needs_reward=True))
        tasks = training.tasks if training else None
        path = Path(out or _new_folder())
        what = identity("train", recipe, tasks, material.data)
        what |= former_hashes(path, what, {"tasks": tasks, "data": material.data})
        folder = stack.enter_context(claim_for_training(path, what, recipe))
        display, done = stack.enter_context(Display(recipe.steps, "step")), folder.progress().step
        display.say(f"{f'resuming after step {done}' if done else 'training'} in {folder.path}")
        runtime = await stack.enter_async_context(Runtime.start(setup, folder, train=True))

        def make_feed(cursor: int, stored: dict[str, Any]) -> Feed:
            return TaskFeed(training, runtime.rollouts, cursor, stored) if training else NoFeed()

        await run_trainer(setup, runtime, folder, display, make_feed, material, tasks)
        display.say(f"the model is in {folder.model}")
        return Run.load(folder.path)


@dataclass(frozen=True, kw_only=True)
class Material:
    """What training reads besides the tasks that it samples."""

    held_out: Plan | None
    data: TaskSet | None
    eval_data: TaskSet | None
    reports: list[str]
    """How many of the supplied rows were kept."""

    @classmethod
    def load(cls, recipe: Recipe) -> Self:
        sft, tasks = recipe.algorithm == "sft", recipe.eval_tasks
        spec = recipe.tasks if sft and recipe.data is None else recipe.data
        open_held_out = functools.partial(
            open_demonstrations, seed=recipe.seed, held_out_from=[recipe.tasks, recipe.data]
        )
        data = None if spec is None else open_demonstrations(spec, recipe.seed)
        eval_data = None if recipe.eval_data is None else open_held_out(recipe.eval_data)
        if sft and tasks is not None and eval_data is None:
            with suppress(ConfigError):  # they are prompts to answer, not conversations to predict
                eval_data, tasks = open_held_out(tasks), None
        selection = Selection(pass_reward=recipe.pass_reward, keep_episode=recipe.keep_episode)
        data, eval_data = (selection.apply(rows) if rows else None for rows in (data, eval_data))
        held_out = None if tasks is None else plan(recipe, "eval", tasks, evaluation=True)
        if any(rows and rows.size is None for rows in (held_out and held_out.tasks, eval_data)):
            raise ConfigError(
                "held-out rows are read at every evaluation, so they need a length: pass a list or a file"
            )
        return cls(held_out=held_out, data=data, eval_data=eval_data, reports=selection.reports)

    def warn_of_overlap(self, tasks: TaskSet | None) -> None:
        trained = [rows for rows in (tasks, self.data) if rows]
        if self.held_out:
            warn_of_overlap(self.held_out.tasks, "eval_tasks", trained)
        if self.eval_data:
            warn_of_overlap(self.eval_data, "the held-out data", trained)


@contextmanager
def claim_for_training(path: Path, what: dict[str, Any], recipe: Recipe) -> Iterator[RunFolder]:
    with RunFolder.claim(path, what) as folder:
        if (done := folder.progress().step) > recipe.steps:
            raise ConfigError(f"{folder.path} has trained {done} steps already, more than steps={recipe.steps}")
        yield folder


async def run_trainer(
    setup: Setup,
    runtime: Runtime,
    folder: RunFolder,
    display: Display,
    make_feed: Callable[[int, dict[str, Any]], Feed],
    material: Material,
    tasks: TaskSet | None = None,
) -> None:
    """`make_feed` gets the restored cursor, and the tags of the stored episodes. Its feed draws from `tasks`."""
    backend, recipe, settings = runtime.backend, setup.recipe, setup.settings
    assert backend is not None
    generators = GeneratorRecord(folder.path, tasks, material.data)
    generators.check()
    for line in material.reports:
        display.say(line)
    material.warn_of_overlap(tasks)
    data = await supplied_data(setup, material.data) if material.data else None
    eval_data = await supplied_data(setup, material.eval_data) if material.eval_data else None

    def export(draft: Path) -> None:
        backend.export(draft)
        processor = copy.copy(setup.processor)
        processor.chat_template = recipe.chat_template or processor.chat_template
        processor.save_pretrained(draft)

    tokenizer = setup.chat_format.tokenizer
    teacher = (
        await load_teacher(settings, tokenizer, runtime.compute, runtime.scorer_gpus) if settings.teacher else None
    )
    async with aclosing(teacher) if teacher else nullcontext(), open_sinks(recipe, folder.path) as send:

        def report(row: dict[str, Any], sample: Trajectory | None) -> None:
            generators.save()
            display.step(row, sample)
            send(row)

        stages = Stages(
            backend=backend,
            compute=runtime.compute,
            episodes=runtime.episodes,
            settings=settings,
            algorithm=Algorithm.of(
                settings, advantage=recipe.advantage, loss=recipe.loss, keep_group=recipe.keep_group
            ),
            teacher=teacher,
            data=data,
            replay_sampler=recipe.replay_sampler or informative,
        )
        shared: dict[str, Any] = {"stages": stages, "rollouts": runtime.rollouts, "folder": folder}
        evaluator = Evaluator(tasks=material.held_out, data=eval_data, export=export, **shared)
        guards = Guards(stages=stages, rollouts=runtime.rollouts, engine=runtime.engine)
        evaluate = evaluator if material.held_out or eval_data else None
        trainer = Trainer(evaluate=evaluate, report=report, guards=guards, **shared)
        await evaluator.discard_leftovers()
        await trainer.restore()
        display.history(list(folder.metrics.rows()))
        await trainer.run(make_feed(trainer.progress.cursor, await runtime.episodes.tags()))
        await uninterrupted(runtime.compute.run(folder.save_model, export))
    if any(rows and rows.size is None for rows in (tasks, material.data)):
        material.warn_of_overlap(tasks)  # at the start, only a generator's first rows were known


async def supplied_data(setup: Setup, rows: TaskSet) -> SuppliedData:
    """The rows to imitate, ready to be encoded as the recipe's episodes are."""
    agent = setup.recipe.agent

    @functools.lru_cache(maxsize=32)  # each one probes the template
    def chat_format(variables: str) -> ChatFormat:
        return chat_format_of(setup.recipe, setup.processor, json.loads(variables))

    return SuppliedData(
        rows=rows,
        chat_format=setup.chat_format,
        chat_format_with=lambda variables: chat_format(json.dumps(variables, sort_keys=True)),
        tools=await agent.schemas() if isinstance(agent, AgentLoop) else [],
        max_tokens=setup.settings.max_tokens,
    )


def _new_folder() -> str:
    Path("runs").mkdir(exist_ok=True)
    return tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")
