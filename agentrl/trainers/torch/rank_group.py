"""The torch backend as a group of Ray actors. The driver shares out keys, and puts the answers back in order."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import methodcaller
from pathlib import Path
from typing import Any, NoReturn, Self

import cloudpickle
import ray
import torch
from ray.exceptions import RayError, RayTaskError
from torch import Tensor

from agentrl.cluster.shipped_code import Parcel
from agentrl.cluster.supervisor import RESTART_SECONDS
from agentrl.errors import AgentRLError, ConfigError
from agentrl.runs.backend_state import state_files
from agentrl.settings import Settings
from agentrl.trainers.backend import Batch, Loss
from agentrl.trainers.frozen.host import portable
from agentrl.trainers.stored_batch import Rows, supplied_rows
from agentrl.trainers.torch import balance
from agentrl.trainers.torch import rank_process as rank
from agentrl.trainers.torch.export import Weights
from agentrl.trajectory import Segment

GRACE_SECONDS = 2
"""A rank whose peer has died may say so before Ray does."""


class RankGroup:
    """If one rank fails, the others would wait for it in a collective. So all are ended, and every later call fails."""

    reads_rows = True

    def __init__(self, actors: Sequence[Any], settings: Settings) -> None:
        self._actors, self._settings = actors, settings
        self._starting: list[list[ray.ObjectRef]] = []
        self._failure: AgentRLError | None = None

    @classmethod
    def start(
        cls, model: str, settings: Settings, places: Sequence[Mapping[str, Any]], *, threads: int = 1, loss: Any = None
    ) -> Self:
        """Returns while the ranks load. `places` has each one's Ray options, and ranks on CPUs share `threads`."""
        try:
            code = Parcel.of(loss)
        except ConfigError as error:
            raise ConfigError(f"the loss function cannot be sent to the ranks: {error.__cause__}") from error
        actors = [ray.remote(rank.Rank).options(**{"num_cpus": 0, **place}).remote() for place in places]
        group, address, each = cls(actors, settings), actors[0].listen.remote(), max(1, threads // len(actors))
        joins = [
            actor.join.remote(address, number, len(actors), bool(place.get("num_gpus")), each, code)
            for number, (actor, place) in enumerate(zip(actors, places, strict=True))
        ]
        group._starting = [joins]
        group.load_model(model, settings)
        return group

    def load_model(self, model: str, settings: Settings) -> None:
        """Begin again from a model, in the same processes."""
        self._settings = settings
        self._starting.append([actor.load.remote(portable(model), settings) for actor in self._actors])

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

    def logprobs(self, segments: Rows | Sequence[Segment], reference: bool = False) -> Tensor:
        results, order = self._scored(segments, "logprobs", reference=reference)
        return torch.cat(results)[order]

    def logprobs_and_values(self, segments: Rows | Sequence[Segment]) -> tuple[Tensor, Tensor]:
        results, order = self._scored(segments, "logprobs_and_values")
        logprobs, values = (torch.cat(parts)[order] for parts in zip(*results, strict=True))
        return logprobs, values

    def update(self, batch: Rows | Batch, loss: Loss) -> dict[str, float]:
        parts: Sequence[Rows | Batch]
        if isinstance(batch, Rows):
            parts = [batch.select(share) for share in self._shares(batch)]
        else:
            rows = Rows(rows=supplied_rows(batch.segments))
            parts = [_select(batch, share, _places(rows, share)) for share in self._shares(rows)]
        return self.run(partial(rank.update, loss), parts)[0]

    def weights(self) -> Weights:
        def source(method: str, *args: Any) -> Any:
            return self.run(partial(rank.on_model, method, args))[0]

        return Weights.of(source, self._settings)

    def save(self, folder: Path) -> None:
        self.run(methodcaller("save", folder.absolute()))
        _check_shared(folder, all(path.exists() for path in state_files(folder, len(self._actors))))

    def load(self, folder: Path) -> None:
        self.run(methodcaller("load", folder.absolute()))

    def export(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)  # if a rank made it, NFS could go on saying that it is not here
        self.run(methodcaller("export", folder.absolute()))
        _check_shared(folder, any(folder.iterdir()))

    def offload(self) -> None:
        self.run(methodcaller("offload"))

    def reload(self) -> None:
        self.run(methodcaller("reload"))

    def _scored(self, given: Rows | Sequence[Segment], method: str, **options: Any) -> tuple[list[Any], Tensor]:
        """Each rank's result, and the order that gives their tokens, end to end, as the rows have them."""
        rows = given if isinstance(given, Rows) else Rows(rows=supplied_rows(given))
        shares = self._shares(rows)
        results = self.run(partial(rank.score, method, options), [rows.select(share) for share in shares])
        return results, _places(rows, list(chain(*shares))).argsort()

    def _shares(self, rows: Rows) -> list[balance.Piece]:
        """The ranks read a group to count its distinct tokens, since the driver has only its keys."""
        ranks = len(self._actors)
        pieces = balance.pieces(rows.rows, ranks)
        sources = [rows.rows[piece[0]].source for piece in pieces]
        costs = [len(source.ids) if isinstance(source, Segment) else 1 for source in sources]
        stored = [at for at, source in enumerate(sources) if isinstance(source, str)]
        if stored and 1 < ranks < len(pieces):
            turns = [stored[number::ranks] for number in range(ranks)]
            counts = self.run(rank.measure, [[rows.select(pieces[at]) for at in turn] for turn in turns])
            for at, count in zip(chain(*turns), chain(*counts), strict=True):
                costs[at] = count
        return balance.balanced(pieces, costs, ranks)

    def _results(self, calls: list[ray.ObjectRef], seconds: float | None = None) -> list[Any]:
        results, deadline = {}, seconds and time.monotonic() + seconds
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


def _places(rows: Rows, indices: Sequence[int]) -> Tensor:
    """Where these rows' tokens are among those of all the rows."""
    sizes = [row.tokens for row in rows.rows]
    spans = torch.arange(sum(sizes)).split(sizes) if sizes else ()
    return torch.cat([torch.arange(0), *(spans[index] for index in indices)])


def _select(batch: Batch, indices: Sequence[int], places: Tensor) -> Batch:
    columns = {name: column[places] for name, column in batch.columns.items()}
    return replace(batch, segments=[batch.segments[i] for i in indices], columns=columns, weights=batch.weights[places])


def _check_shared(folder: Path, arrived: bool) -> None:
    if not arrived:
        raise AgentRLError(f"what the ranks wrote to {folder} is not here: every node must share the run folder")
