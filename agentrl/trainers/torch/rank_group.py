"""The ranks as a group of Ray actors, which all run each job."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import cloudpickle
import ray
from ray.exceptions import RayError, RayTaskError

from agentrl.cluster.shipped_code import ShippedCode
from agentrl.cluster.supervisor import RESTART_SECONDS
from agentrl.errors import AgentRLError, ConfigError
from agentrl.models.pretrained import portable_name
from agentrl.trainers.backend import Needs
from agentrl.trainers.losses import PolicyLoss
from agentrl.trainers.torch.config import TorchConfig
from agentrl.trainers.torch.rank_process import Rank

GRACE_SECONDS = 2
"""A rank whose peer has died may say so before Ray does."""


class RankGroup:
    """If one rank fails, the others would wait for it in a collective. So all are ended, and every later call fails."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self.size = len(actors)
        self.readers = 1
        """How many neighbouring ranks read the same share of a batch."""
        self._actors = actors
        self._starting: list[list[ray.ObjectRef]] = []
        self._failure: AgentRLError | None = None

    @classmethod
    def start(cls, places: Sequence[Mapping[str, Any]], *, threads: int = 1, loss: PolicyLoss | None = None) -> Self:
        """Returns while the ranks meet. `places` has each one's Ray options, and ranks on CPUs share `threads`."""
        try:
            code = ShippedCode.of(loss)
        except ConfigError as error:
            raise ConfigError(f"the loss function cannot be sent to the ranks: {error.__cause__}") from error
        actors = [ray.remote(Rank).options(**{"num_cpus": 0, **place}).remote() for place in places]
        address = actors[0].listen.remote()
        threads_each = max(1, threads // len(actors))
        joins = [
            actor.join.remote(address, number, len(actors), bool(place.get("num_gpus")), threads_each, code)
            for number, (actor, place) in enumerate(zip(actors, places, strict=True))
        ]
        group = cls(actors)
        group._starting.append(joins)
        return group

    def load_model(self, model: str, config: TorchConfig, needs: Needs) -> None:
        """Have each rank make its backend. Returns while they load."""
        self.readers = config.train_tensor_parallel
        self._starting.append([actor.load.remote(portable_name(model), config, needs) for actor in self._actors])

    def ready(self) -> None:
        while self._starting:
            self._results(self._starting.pop(0), RESTART_SECONDS if len(self._starting) else None)

    def close(self) -> None:
        self._failure = self._failure or AgentRLError("the ranks have been stopped")
        for actor in self._actors if ray.is_initialized() else ():  # a call would start a Ray, with Ray's defaults
            ray.kill(actor)

    def run(self, job: Callable[..., Any], *shares: Sequence[Any]) -> list[Any]:
        """`job(backend, ...)` on every rank, with that rank's item of each of `shares`."""
        if self._failure:
            raise self._failure
        self.ready()
        pickled = cloudpickle.dumps(job)  # Ray's own copy does not know which recipe files go by value
        return self._results([a.run.remote(pickled, *own) for a, *own in zip(self._actors, *shares, strict=True)])

    def run_on_batch(self, job: Callable[..., Any], shares: Sequence[Any]) -> list[Any]:
        """Like `run`, with one share and one result for all the ranks that read the same."""
        return self.run(job, [share for share in shares for _ in range(self.readers)])[:: self.readers]

    def _results(self, calls: list[ray.ObjectRef], seconds: float | None = None) -> list[Any]:
        results = {}
        deadline = seconds and time.monotonic() + seconds
        while waiting := [call for call in calls if call not in results]:
            done, _ = ray.wait(waiting, timeout=deadline and max(0, deadline - time.monotonic()))
            if not done:
                self._fail(AgentRLError(f"the {len(calls)} ranks did not all start and meet within {seconds} s"))
            try:
                results[done[0]] = ray.get(done[0])
            except RayError as error:
                self._fail(_first_cause(calls, done[0], error))
        return [results[call] for call in calls]

    def _fail(self, error: AgentRLError) -> NoReturn:
        self._failure = error
        self.close()
        raise error


def _first_cause(calls: list[ray.ObjectRef], failed: ray.ObjectRef, error: RayError) -> AgentRLError:
    """A death explains the errors of the other ranks. Otherwise the first error does."""
    for call in ray.wait(calls, num_returns=len(calls), timeout=GRACE_SECONDS)[0]:
        try:
            ray.get(call)
        except RayTaskError:
            pass
        except RayError as death:
            failed, error = call, death
            break
    if not isinstance(error, RayTaskError):
        what = f"died, perhaps for lack of memory: {' '.join(str(error).split())}"
    elif isinstance(error.cause, AgentRLError):
        return error.cause
    else:
        what = "failed: " + re.sub(r"\x1b\[\d+m", "", str(error))  # the rank's traceback, without Ray's colours
    return AgentRLError(f"rank {calls.index(failed)} {what}\nThe same command resumes from the last checkpoint")
