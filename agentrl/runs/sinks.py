"""Where a run's metrics go besides metrics.jsonl. That file is the record, so no sink may stop or hold up a run."""

import asyncio
import copy
import logging
import math
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from agentrl.calling import OwnThread, call, describe
from agentrl.concurrency import cancel_all
from agentrl.errors import import_extra
from agentrl.runs.config import OutputConfig
from agentrl.runs.folder import read_identity

logger = logging.getLogger(__name__)

Row = dict[str, Any]

CALL_SECONDS = 120.0
CLOSE_SECONDS = 60.0
"""How long the end of a run waits for its sinks to catch up."""


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def __call__(self, row: Row) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # A resumed run does the steps after its checkpoint again. This hides their first attempt.
            self._writer = SummaryWriter(str(self._folder / "tensorboard"), purge_step=row["step"])
        for name, value in _numbers(row).items():
            self._writer.add_scalar(name, value, row["step"])
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._run: Any = None

    def __call__(self, row: Row) -> None:
        self._run = self._run or self._start()
        # W&B's own step may never go back, as ours does on resuming, so ours is a metric that the charts go by.
        self._run.log(_numbers(row) | {"step": row["step"]})

    def close(self) -> None:
        if self._run:
            self._run.finish()

    def _start(self) -> Any:
        wandb = import_extra("wandb", "wandb")
        id_file = self._folder / "wandb" / "run-id"
        if not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(os.environ.get("WANDB_RUN_ID") or secrets.token_hex(8))
        run = wandb.init(
            id=id_file.read_text(),
            resume="allow",
            reinit="create_new",  # the user may have a run of their own open
            dir=self._folder,
            project=os.environ.get("WANDB_PROJECT", "agentrl"),
            name=os.environ.get("WANDB_NAME", self._folder.resolve().name),
            config={name: value for name, value in read_identity(self._folder).items() if not isinstance(value, dict)},
            # Metrics and settings only: the command line may hold a key, and the console holds episodes.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, x_disable_stats=True, x_disable_machine_info=True
            ),
        )
        run.define_metric("*", step_metric="step")
        return run


LIBRARIES = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
"""By the setting that turns each on."""


@asynccontextmanager
async def open_sinks(
    config: OutputConfig, on_metrics: Callable[[Row], Any] | None, folder: Path
) -> AsyncIterator[Callable[[Row], None]]:
    """Gives a function that queues a row for every sink, and returns at once."""
    sinks: dict[str, Any] = {name: kind(folder) for name, kind in LIBRARIES.items() if vars(config)[name]}
    sinks |= {"on_metrics": on_metrics} if on_metrics else {}
    queues = {name: asyncio.Queue[Row | None]() for name in sinks}
    feeders = {asyncio.create_task(_feed(name, sinks[name], queues[name])): name for name in sinks}

    def send(row: Row | None) -> None:
        for queue in queues.values():
            queue.put_nowait(copy.deepcopy(row))  # the trainer goes on using its own

    try:
        yield send
    finally:
        send(None)
        try:
            for late in (await asyncio.wait(feeders, timeout=CLOSE_SECONDS))[1] if feeders else ():
                logger.warning("%s did not get the last rows in time; metrics.jsonl has them", feeders[late])
        finally:
            await cancel_all(feeders)


async def _feed(name: str, sink: Any, rows: asyncio.Queue[Row | None]) -> None:
    run = partial(call, timeout=CALL_SECONDS, thread=OwnThread())
    warned = False

    async def attempt(work: Callable[..., Any], *args: Any) -> None:
        nonlocal warned
        try:
            await run(work, *args)
        except Exception as error:
            if not warned:
                logger.warning("%s failed, and the run goes on: %s", name, describe(error))
            warned = True

    while row := await rows.get():
        await attempt(sink, row)
    if name in LIBRARIES:
        await attempt(sink.close)


def _numbers(row: Row) -> dict[str, float]:
    return {name: v for name, v in row.items() if name != "step" and isinstance(v, int | float) and math.isfinite(v)}
