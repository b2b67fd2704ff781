"""`agentrl.train`."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from agentrl.chat.exported import save_chat_files
from agentrl.commands.build import TrainingRuntime, start_training
from agentrl.commands.inputs import TrainingInputs
from agentrl.commands.setup import Setup
from agentrl.commands.trainable import check_trainable
from agentrl.concurrency import run_blocking, uninterrupted
from agentrl.identity.generators import GeneratorRecord
from agentrl.identity.run_identity import with_recorded_defaults
from agentrl.recipe import Recipe
from agentrl.rollouts.schedule import Feed
from agentrl.rollouts.summary import stored_summaries
from agentrl.rollouts.task_feed import Overtaking, TaskFeed
from agentrl.rollouts.task_rests import TaskRests
from agentrl.runs.display import Display
from agentrl.runs.folder import RunFolder
from agentrl.runs.result import Run
from agentrl.runs.sinks import open_sinks
from agentrl.runs.state import TrainerState
from agentrl.settings import Settings
from agentrl.trainers.checkpoints import Checkpoints
from agentrl.trainers.evaluation import Evaluator
from agentrl.trainers.guards import Guards, gap_limit
from agentrl.trainers.learner import Learner
from agentrl.trainers.loop import Trainer
from agentrl.trainers.overlap import Overlap
from agentrl.trainers.replay import Replay, informative
from agentrl.trajectory import Trajectory

STALENESS_PER_LAG = 16


def train(recipe: Recipe, out: str | PathLike[str] | None = None, **overrides: Any) -> Run:
    """Train into the folder `out`, or resume the run that is there. By default, a new folder under `runs/`."""
    return run_blocking(atrain(recipe, out, **overrides))


async def atrain(recipe: Recipe, out: str | PathLike[str] | None = None, **overrides: Any) -> Run:
    recipe = recipe.override(**overrides)
    check_trainable(recipe)
    recipe = with_recorded_defaults(recipe, out)
    inputs = TrainingInputs.load(recipe)
    path = Path(out or _new_folder())
    async with AsyncExitStack() as stack:
        setup = await stack.enter_async_context(
            Setup.load(recipe, inputs.plans, needs_reward=True, trains=True, out=path)
        )
        tasks = inputs.tasks.tasks if inputs.tasks else None
        folder = stack.enter_context(setup.claim("train", path, tasks, inputs.data))
        display = stack.enter_context(Display(recipe.steps, "step", folder.warnings))
        done = folder.state().step
        display.say(f"resuming after step {done} in {folder.path}" if done else f"training in {folder.path}")
        runtime = await stack.enter_async_context(start_training(setup, folder))
        async with restored_trainer(setup, runtime, folder, display, inputs) as trainer:
            await trainer.run(await _feed(inputs, runtime, setup.settings, trainer.state))
        display.say(f"the model is in {folder.model}")
        return Run.load(folder.path)


@asynccontextmanager
async def restored_trainer(
    setup: Setup, runtime: TrainingRuntime, folder: RunFolder, display: Display, inputs: TrainingInputs
) -> AsyncIterator[Trainer]:
    """A trainer at its last checkpoint, for the block to run. If that succeeds, the model is saved."""
    settings = setup.settings
    generators = GeneratorRecord(folder.path, *inputs.trained)
    generators.check()
    for line in inputs.reports:
        display.say(line)
    inputs.warn_of_overlap()
    algorithm = setup.algorithm
    learner, engines, episodes = runtime.learner, runtime.engines, runtime.episodes
    export = partial(_export, setup, learner)
    async with (
        algorithm.started(runtime.frozen, setup.chat_format.tokenizer),
        open_sinks(settings, setup.recipe.on_metrics, folder.path) as send,
    ):

        def report(row: dict[str, Any], sample: Trajectory | None) -> None:
            generators.save()
            display.step(row, sample)
            send(row)

        eval_data = await setup.demonstrations(inputs.eval_data) if inputs.eval_data else None
        trainer = Trainer(
            config=settings,
            algorithm=algorithm,
            learner=learner,
            engines=engines,
            episodes=episodes,
            replay=Replay(settings, settings, setup.recipe.replay_sampler or informative),
            demonstrations=await setup.demonstrations(inputs.data) if inputs.data else None,
            evaluator=Evaluator(
                settings,
                inputs.held_out,
                eval_data,
                algorithm,
                runtime.runner,
                engines,
                learner,
                episodes,
                folder,
                export,
            ),
            checkpoints=Checkpoints(folder, episodes, learner, settings, settings.replay_steps),
            guards=Guards(
                algorithm, engines, learner, episodes, gap_limit(settings.dtype), settings.pass_reward, settings.steps
            ),
            overlap=Overlap(algorithm, engines, enabled=settings.overlap if runtime.may_overlap else False),
            report=report,
        )
        await trainer.restore()
        display.history(list(folder.metrics.rows()))
        yield trainer
        await uninterrupted(learner.compute.run(folder.save_model, export))
    if any(rows.size is None for rows in inputs.trained):
        inputs.warn_of_overlap()  # at the start, only a generator's first rows were known


async def _feed(inputs: TrainingInputs, runtime: TrainingRuntime, settings: Settings, state: TrainerState) -> Feed:
    if not inputs.tasks:
        return Feed()
    overtaking = None
    if (staleness := settings.max_staleness or STALENESS_PER_LAG * settings.max_lag) > settings.max_lag:
        overtaking = Overtaking(
            max_staleness=staleness, groups_per_step=settings.groups_per_step, version=lambda: runtime.engines.version
        )
    stored = await stored_summaries(runtime.episodes)
    rests = TaskRests(settings.max_task_rest, state.task_rests) if settings.max_task_rest else None
    return TaskFeed(
        inputs.tasks,
        runtime.runner,
        stored,
        cursor=state.cursor,
        overtaken=state.overtaken,
        overtaking=overtaking,
        rests=rests,
        logged=await runtime.episodes.journals.oldest_versions(),
    )


def _export(setup: Setup, learner: Learner, folder: Path) -> None:
    """Write the model with its tokenizer, and the templates that it was trained with."""
    learner.export(folder)
    save_chat_files(setup.processor, setup.chat_format, folder)


def _new_folder() -> str:
    return str(Path("runs", time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(4)).absolute())
