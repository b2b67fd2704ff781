"""`agentrl.serve`."""

import asyncio
import os
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from anyio.from_thread import start_blocking_portal

from agentrl.commands.build import Runtime, TrainingRuntime, start_sampling, start_training
from agentrl.commands.inputs import TrainingInputs, plan
from agentrl.commands.setup import Setup
from agentrl.commands.train import restored_trainer
from agentrl.commands.trainable import check_trainable
from agentrl.concurrency import cancel_all, run_blocking
from agentrl.engines.pool import EnginePool
from agentrl.errors import ConfigError, import_extra
from agentrl.identity.run_identity import with_recorded_defaults
from agentrl.recipe import Recipe
from agentrl.rollouts.group import Job
from agentrl.rollouts.schedule import Plan
from agentrl.rollouts.worker import AgentLoopWorker
from agentrl.runs.display import Display
from agentrl.runs.folder import RunFolder
from agentrl.server.feed import SessionFeed
from agentrl.server.limits import Limits
from agentrl.trainers.algorithm import algorithm_named

Out = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Server:
    url: str
    folder: Path
    training: asyncio.Task[None] | None = field(repr=False)
    """Done once the last step is trained and the model is saved."""

    async def wait(self) -> None:
        """Never returns. It raises if training fails."""
        if self.training:
            await asyncio.shield(self.training)
        await asyncio.Future()


def serve(recipe: Recipe | str, out: Out, **options: Any) -> None:
    """Serve a recipe, or a model by its name, until interrupted. The options are those of `serving`."""
    run_blocking(aserve(recipe, out, **options))


async def aserve(recipe: Recipe | str, out: Out, **options: Any) -> None:
    async with serving(recipe, out, **options) as server:
        await server.wait()


@contextmanager
def serve_in_background(recipe: Recipe | str, out: Out, *, port: int = 0, **options: Any) -> Iterator[Server]:
    """Serve on a thread until the block ends, by default on a free port. Blocking clients may be used within it."""
    with (
        start_blocking_portal(name="agentrl-server") as portal,
        portal.wrap_async_context_manager(_serving_until_failure(recipe, out, port=port, **options)) as server,
    ):
        yield server


@asynccontextmanager
async def _serving_until_failure(recipe: Recipe | str, out: Out, **options: Any) -> AsyncIterator[Server]:
    """A failure of training ends the server at once, and is raised when the block ends."""
    started: asyncio.Future[Server] = asyncio.Future()

    async def run() -> None:
        async with serving(recipe, out, **options) as server:
            started.set_result(server)
            await server.wait()

    async with _in_background(run(), started):
        yield started.result()


@asynccontextmanager
async def _in_background(
    work: Coroutine[Any, Any, None], ready: asyncio.Future[Any]
) -> AsyncIterator[asyncio.Task[None]]:
    """Run `work` beside a block that starts once `ready` is done. An error of the work is raised at either end."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task, ready], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
        yield task
    finally:
        await cancel_all([task])
        if not task.cancelled():
            task.result()


@asynccontextmanager
async def serving(
    recipe: Recipe | str,
    out: Out,
    *,
    train: bool = False,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    **overrides: Any,
) -> AsyncIterator[Server]:
    """Serve on this event loop until the block ends. `overrides` are fields of the recipe, or of `Limits`."""
    import_extra("agentrl.server.standalone", "server")
    from agentrl.server.dispatcher import Dispatcher
    from agentrl.server.listener import Listener
    from agentrl.server.standalone import run_standalone

    api_key = os.environ.get("AGENTRL_API_KEY") if api_key is None else api_key
    limits = Limits(**{spec.name: overrides.pop(spec.name) for spec in fields(Limits) if spec.name in overrides})
    recipe = (recipe if isinstance(recipe, Recipe) else Recipe(model=recipe, tasks=None)).override(**overrides)
    _check_servable(recipe, train)
    recipe = with_recorded_defaults(recipe, out).override(colocate=False)  # or else the plan might choose it
    # Clients bring the tasks. The recipe's own only say which agents and rewards there are.
    served = plan(recipe, "serve", [{"prompt": "?"}] if recipe.tasks is None else recipe.tasks)
    inputs = TrainingInputs.load(recipe, with_tasks=False) if train else None
    async with AsyncExitStack() as stack:
        listener = Listener.bind_guarded(host, port, api_key)  # first, since loading a model can take minutes
        stack.push_async_callback(listener.aclose)
        plans = [served, *inputs.plans] if inputs else [served]
        setup = await stack.enter_async_context(
            Setup.load(recipe, plans, needs_reward=False, trains=train, out=Path(out))
        )
        setup.chat_format.check()
        runtime: Runtime
        feed = training = engines = None
        if inputs:
            folder = stack.enter_context(setup.claim("serve --train", Path(out), None, inputs.data))
            runtime = await stack.enter_async_context(start_training(setup, folder))
            engines = runtime.engines
            feed = _new_feed(setup, engines, limits)
            restored: asyncio.Future[None] = asyncio.Future()  # clients must not reach the weights of before
            learning = _learn(setup, runtime, folder, feed, inputs, restored)
            training = await stack.enter_async_context(_in_background(learning, restored))
        else:
            folder = stack.enter_context(setup.claim("serve", Path(out), None))
            runtime = await stack.enter_async_context(start_sampling(setup, folder))
        assert isinstance(runtime.runner, AgentLoopWorker)  # there are no workers, and no reward model
        dispatcher = Dispatcher(model=recipe.model, limits=limits)
        service = run_standalone(
            listener, dispatcher, runtime.runner, jobs=_jobs(served), feed=feed, api_key=api_key, engines=engines
        )
        await stack.enter_async_context(service)
        print(f"serving {recipe.model} at {listener.url}; sessions are stored in {folder.path}", flush=True)
        yield Server(url=listener.url, folder=folder.path, training=training)


def _check_servable(recipe: Recipe, train: bool) -> None:
    if recipe.endpoint:
        raise ConfigError("a server samples from its own model, so it takes no endpoint")
    if recipe.colocate:
        raise ConfigError("a server's clients may call at any time, so it cannot take turns: leave out colocate")
    if recipe.max_task_rest:
        raise ConfigError("a server's clients choose their tasks, so it takes no max_task_rest")
    if recipe.branches:
        raise ConfigError("a server cannot run its clients' agents again, so it takes no branches; turn_credit works")
    if recipe.workers:
        raise ConfigError("a server samples in its own process, so it takes no workers")
    if recipe.reward_model or not algorithm_named(recipe.algorithm).learns_from_rewards:
        raise ConfigError("a server learns from its clients' rewards, so it takes no reward_model, sft or distill")
    if train:
        check_trainable(recipe)


def _new_feed(setup: Setup, engines: EnginePool, limits: Limits) -> SessionFeed:
    return SessionFeed(
        setup.settings.group_size,
        max_staleness=setup.settings.max_staleness or setup.settings.max_lag,
        version=lambda: engines.version,
        limits=limits,
        compares=setup.algorithm.compares_episodes,
    )


def _jobs(served: Plan) -> dict[str, Job]:
    names = [str(source.name) for source in served.tasks.sources]
    blank = partial(Job, group="", task={}, size=served.size, sampling=served.sampling)
    return {name: blank(source=name, program=served.program(name)) for name in names}


async def _learn(
    setup: Setup,
    runtime: TrainingRuntime,
    folder: RunFolder,
    feed: SessionFeed,
    inputs: TrainingInputs,
    restored: asyncio.Future[None],
) -> None:
    async with aclosing(feed):
        with Display(setup.settings.steps, "step", folder.warnings) as display:
            async with restored_trainer(setup, runtime, folder, display, inputs) as trainer:
                restored.set_result(None)
                await trainer.run(feed)
            display.say(f"the model is in {folder.model}; still serving it")
