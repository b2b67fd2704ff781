"""`agentrl.serve`."""

import asyncio
import concurrent.futures
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from threading import Thread
from typing import Any

from agentrl.commands.build import Runtime, Setup, plan
from agentrl.commands.train import Material, claim_for_training, run_trainer
from agentrl.concurrency import cancel_all, run_blocking
from agentrl.errors import ConfigError, import_extra
from agentrl.identity.run_identity import identity, with_recorded_defaults
from agentrl.recipe import Recipe
from agentrl.rollouts.group import Job
from agentrl.rollouts.schedule import Plan
from agentrl.runs.display import Display
from agentrl.runs.folder import RunFolder
from agentrl.server.feed import SessionFeed
from agentrl.server.limits import Limits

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
    started: concurrent.futures.Future[Server] = concurrent.futures.Future()
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()
    ended: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def main() -> None:
        try:
            async with serving(recipe, out, port=port, **options) as server:
                started.set_result(server)
                # A failure of training ends the server at once, and is raised when the block ends.
                ends = [asyncio.wrap_future(stop), asyncio.create_task(server.wait())]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                await cancel_all(ends)
        except Exception as error:
            if not started.done():
                started.set_exception(error)
            ended.set_exception(error)
        else:
            ended.set_result(None)

    Thread(target=asyncio.run, args=[main()], name="agentrl-server", daemon=True).start()
    try:
        yield started.result()
    finally:
        stop.cancel()
        ended.result()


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
    import_extra("agentrl.server.service", "server")
    from agentrl.server.core import Core
    from agentrl.server.listener import Listener
    from agentrl.server.service import run_service

    api_key = os.environ.get("AGENTRL_API_KEY") if api_key is None else api_key
    limits = Limits(**{spec.name: overrides.pop(spec.name) for spec in fields(Limits) if spec.name in overrides})
    recipe = (recipe if isinstance(recipe, Recipe) else Recipe(model=recipe, tasks=None)).override(**overrides)
    _check_servable(recipe, train)
    recipe = with_recorded_defaults(recipe, out)
    served, material = _plans(recipe, train)
    async with AsyncExitStack() as stack:
        listener = Listener.bind_guarded(host, port, api_key)  # first, since loading a model can take minutes
        stack.push_async_callback(listener.aclose)
        plans = [served, *filter(None, [material.held_out if material else None])]
        setup = await stack.enter_async_context(Setup.load(recipe, plans, needs_reward=False))
        setup.chat_format.check()
        what = identity("serve --train" if train else "serve", recipe, None, material.data if material else None)
        folder = stack.enter_context(claim_for_training(Path(out), what, recipe))
        runtime = await stack.enter_async_context(Runtime.start(setup, folder, train=train))
        assert runtime.worker is not None
        feed, training = None, None
        if material:
            feed = SessionFeed(recipe.group_size, compares=recipe.compares_episodes)
            training = await stack.enter_async_context(_training(setup, runtime, folder, feed, material))
        core = Core(model=recipe.model, limits=limits)
        service = run_service(listener, core, runtime.worker, jobs=_jobs(served), feed=feed, api_key=api_key)
        await stack.enter_async_context(service)
        print(f"serving {recipe.model} at {listener.url}; sessions are stored in {folder.path}", flush=True)
        yield Server(url=listener.url, folder=folder.path, training=training)


def _check_servable(recipe: Recipe, train: bool) -> None:
    if recipe.endpoint:
        raise ConfigError("a server samples from its own model, so it takes no endpoint")
    if recipe.colocate:
        raise ConfigError("a server's clients may call at any time, so it cannot take turns: leave out colocate")
    if recipe.workers:
        raise ConfigError("a server samples in its own process, so it takes no workers")
    if recipe.reward_model or recipe.algorithm in ("sft", "distill"):
        raise ConfigError("a server learns from its clients' rewards, so it takes no reward_model, sft or distill")
    if train:
        recipe.check_trainable()


def _plans(recipe: Recipe, train: bool) -> tuple[Plan, Material | None]:
    # Clients bring the tasks. The recipe's own only say which agents and rewards there are.
    served = plan(recipe, "serve", [{"prompt": "?"}] if recipe.tasks is None else recipe.tasks)
    return served, Material.load(recipe) if train else None


def _jobs(served: Plan) -> dict[str, Job]:
    names = [str(source.name) for source in served.tasks.sources]
    shared: dict[str, Any] = {"group": "", "task": {}, "size": served.size, "sampling": served.sampling}
    return {name: Job(source=name, program=served.program(name), **shared) for name in names}


@asynccontextmanager
async def _training(
    setup: Setup, runtime: Runtime, folder: RunFolder, feed: SessionFeed, material: Material
) -> AsyncIterator[asyncio.Task[None]]:
    """The block starts once a checkpoint's weights are live."""
    restored: asyncio.Future[None] = asyncio.Future()

    def make_feed(*_: object) -> SessionFeed:
        restored.set_result(None)
        return feed

    async def learn() -> None:
        try:
            with Display(setup.settings.steps, "step") as display:
                await run_trainer(setup, runtime, folder, display, make_feed, material)
                display.say(f"the model is in {folder.model}; still serving it")
        finally:
            await feed.aclose()

    task = asyncio.create_task(learn())
    try:
        await asyncio.wait([task, restored], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
        yield task
    finally:
        await cancel_all([task])
        if not task.cancelled():
            task.result()
