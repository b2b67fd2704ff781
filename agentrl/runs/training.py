"""`agentrl.train`."""

import tempfile
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from agentrl.concurrency import run_blocking, uninterrupted
from agentrl.errors import ConfigError
from agentrl.recipe import Recipe
from agentrl.rollouts.schedule import Plan, TaskFeed, one_pass
from agentrl.runs.display import Display
from agentrl.runs.identity import identity
from agentrl.runs.passes import conclusive_summary
from agentrl.runs.runtime import Runtime, Setup, plan
from agentrl.trainers.loop import Feed, Trainer
from agentrl.trainers.run_folder import RunFolder
from agentrl.trainers.stages import Stages


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: Path
    model: Path
    """The trained model and its tokenizer, for `from_pretrained`."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""


def train(recipe: Recipe, out: str | PathLike[str] | None = None, **overrides: Any) -> Run:
    """Train into the folder `out`, or resume the run that is there. By default, a new folder under `runs/`."""
    return run_blocking(atrain(recipe, out, **overrides))


async def atrain(recipe: Recipe, out: str | PathLike[str] | None = None, **overrides: Any) -> Run:
    recipe = recipe.override(**overrides)
    recipe.check_trainable()
    training = plan(recipe, "train", recipe.tasks)
    held_out = (
        None if recipe.eval_tasks is None else plan(recipe, "eval", recipe.eval_tasks, evaluation=True, keep=False)
    )
    if held_out and held_out.tasks.size is None:
        raise ConfigError("eval_tasks are read at every evaluation, so they must have a length: pass a list or a file")

    async with Setup.load(recipe, [training, *filter(None, [held_out])], needs_reward=True) as setup:
        with RunFolder.claim(Path(out or _new_folder()), identity("train", recipe, training.tasks)) as folder:
            done = folder.progress().step
            if done > recipe.steps:
                raise ConfigError(f"{folder.path} has trained {done} steps already, more than steps={recipe.steps}")
            with Display(recipe.steps, "step") as display:
                display.say(f"{f'resuming after step {done}' if done else 'training'} in {folder.path}")
                async with Runtime.start(setup, folder, train=True) as runtime:
                    await run_trainer(
                        setup,
                        runtime,
                        folder,
                        display,
                        lambda cursor, stored: TaskFeed(training, runtime.rollouts, cursor, stored),
                        held_out,
                    )
                display.say(f"the model is in {folder.model}")
            return Run(folder=folder.path, model=folder.model, metrics=folder.read_metrics())


async def run_trainer(
    setup: Setup,
    runtime: Runtime,
    folder: RunFolder,
    display: Display,
    make_feed: Callable[[int, dict[str, Any]], Feed],
    held_out: Plan | None = None,
) -> None:
    """`make_feed` gets the restored cursor, and the tags of the stored episodes that are still to be trained on."""
    backend = runtime.backend
    assert backend is not None

    async def evaluate() -> dict[str, Any]:
        assert held_out is not None
        start = time.perf_counter()
        async with aclosing(one_pass(held_out, runtime.rollouts)) as groups:
            return conclusive_summary([group async for group in groups]) | {"seconds": time.perf_counter() - start}

    def export(draft: Path) -> None:
        backend.export(draft)
        setup.processor.save_pretrained(draft)

    trainer = Trainer(
        stages=Stages(backend, runtime.compute, runtime.episodes, setup.settings),
        rollouts=runtime.rollouts,
        folder=folder,
        evaluate=evaluate if held_out else None,
        report=display.step,
    )
    await trainer.restore()
    display.history(folder.read_metrics())
    await trainer.run(make_feed(trainer.progress.cursor, await runtime.episodes.tags()))
    await uninterrupted(runtime.compute.run(folder.save_model, export))


def _new_folder() -> str:
    Path("runs").mkdir(exist_ok=True)
    return tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs")
