"""Ray actors that come back when they die: calling them, and deciding when to give up on one."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agentrl.concurrency import cancel_all, gather_or_cancel
from agentrl.errors import AgentRLError

logger = logging.getLogger(__name__)

DEATHS = (RayActorError, OutOfMemoryError)
MAX_DEATHS = 4
"""Of one actor, while one piece of work waits."""
RESTART_SECONDS = 600
"""For the cluster to find room for an actor. Loading a model comes after, and may take longer."""


class Watched:
    """The actor's side. Ray repeats only the constructor after a death, so the supervisor calls `start` again."""

    def __init__(self) -> None:
        self.started = asyncio.Event()

    async def ping(self) -> None:
        pass

    async def ready(self) -> None:
        await self.started.wait()

    async def watch(self) -> None:
        """Lasts as long as the process that was started."""
        if self.started.is_set():
            await asyncio.Event().wait()


async def answer(call: ray.ObjectRef) -> Any:
    """An error comes out as the actor raised it, with Ray's traceback as its cause."""
    try:
        return await call
    except RayTaskError as error:
        raise error.cause from error


@contextmanager
def cancelling(call: Any) -> Iterator[None]:
    """If the caller gives up, so does the actor."""
    try:
        yield
    except BaseException:
        if ray.is_initialized():  # otherwise this call would start a Ray, with Ray's defaults
            ray.cancel(call, recursive=False)
        raise


async def revived(handle: Any) -> None:
    try:
        await asyncio.wait_for(handle.ping.options(max_task_retries=-1).remote(), RESTART_SECONDS)
    except DEATHS as error:
        raise AgentRLError(f"a Ray actor is gone for good: {error}") from error
    except TimeoutError as error:
        raise AgentRLError(f"the Ray cluster had no room for an actor within {RESTART_SECONDS} s") from error


@dataclass(kw_only=True, eq=False)
class Actor:
    name: str
    handle: Any
    start: Callable[[Any], Any]
    """Makes the call, on a handle, that gets a new process ready."""
    up: bool = False
    load: int = 0
    deaths: list[float] = field(default_factory=list)


def least_loaded(actors: Sequence[Actor]) -> Actor:
    return min(actors, key=lambda actor: (not actor.up, actor.load))


class Supervisor:
    """Lives in the driver. When it gives up on one actor it ends them all, so that every waiting call fails at once."""

    def __init__(self) -> None:
        self._actors: list[Actor] = []
        self._spawned: Counter[type[Watched]] = Counter()
        self._watchers: list[asyncio.Task[None]] = []
        self._waiting_since: list[float] = []
        self._failure: Exception | None = None

    def spawn(self, name: str, kind: type[Watched], start: Callable[[Any], Any], gpus: int = 0, **place: Any) -> Actor:
        """Start an actor, without waiting for it. `place` has Ray's options."""
        options = {"max_restarts": -1, "max_concurrency": 10**6, "scheduling_strategy": "SPREAD", "num_gpus": gpus}
        if not gpus and not place:
            # Ray puts an actor that asks for nothing on a random node, whatever its strategy. So ask for one byte.
            place = {"memory": 1, "scheduling_strategy": self._next_node(kind)}
        actor = Actor(name=name, handle=ray.remote(num_cpus=0, **options | place)(kind).remote(), start=start)
        self._actors.append(actor)
        self._watchers.append(asyncio.create_task(self._watch(actor)))
        return actor

    def _next_node(self, kind: type[Watched]) -> NodeAffinitySchedulingStrategy:
        """Actors of a kind take the nodes in turn. If its node dies, an actor moves to another."""
        nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
        self._spawned[kind] += 1
        return NodeAffinitySchedulingStrategy(nodes[self._spawned[kind] % len(nodes)], soft=True)

    async def persist(self, actor: Actor, attempt: Callable[[int], Any]) -> Any:
        """Await `attempt(0)`, and after each death of the actor the next attempt."""
        self._waiting_since.append(since := time.monotonic())
        try:
            number = 0
            while True:
                try:
                    return await attempt(number)
                except DEATHS:
                    number += 1
                    await revived(actor.handle)
        except Exception:
            if self._failure:
                raise self._failure from self._failure.__cause__
            raise
        finally:
            self._waiting_since.remove(since)

    async def call(self, actor: Actor, call: Callable[[Any], Any]) -> Any:
        """The result of `call(handle)`. It is made again after each death of the actor."""
        return await self.persist(actor, lambda _: answer(call(actor.handle)))

    async def started(self) -> None:
        """Wait until every actor is ready."""
        await gather_or_cancel(self.call(actor, actor.start) for actor in self._actors)

    async def aclose(self) -> None:
        await cancel_all(self._watchers)
        self._kill()

    async def _watch(self, actor: Actor) -> None:
        try:
            while True:
                await revived(actor.handle)
                try:
                    await answer(actor.start(actor.handle))
                    actor.up = True
                    await actor.handle.watch.remote()
                except DEATHS as error:
                    self._count_death(actor, error)
        except Exception as error:
            self._failure = self._failure or error
            self._kill()

    def _count_death(self, actor: Actor, error: Exception) -> None:
        actor.up = False
        now = time.monotonic()
        oldest = min(self._waiting_since, default=now)
        actor.deaths = [when for when in actor.deaths if when >= oldest] + [now]
        if self._failure or len(actor.deaths) >= MAX_DEATHS:
            raise AgentRLError(f"{actor.name} died {len(actor.deaths)} times over the same work: {error}") from error
        logger.warning("%s died, and is being restarted", actor.name)

    def _kill(self) -> None:
        """Last first: a worker must not outlive its engine, and record that as a failure of its episodes."""
        for actor in reversed(self._actors):
            ray.kill(actor.handle)
