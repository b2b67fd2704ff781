"""Noticing what a log has lost, and making it fit to be written again."""

import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from agentrl.store.atomic import fsync
from agentrl.store.cells import OpenFile
from agentrl.store.log import (
    MAGIC,
    Damage,
    Record,
    forget_synced,
    is_current,
    records,
    synced_size,
    write_log,
    writing_to,
)

logger = logging.getLogger(__name__)


def lost_end(file: OpenFile, position: int) -> list[str]:
    """A report if the log was cut short. `position` is where its last record ended when it was read."""
    path = Path(file.name)
    synced = synced_size(path)
    size = os.fstat(file.fileno()).st_size
    with suppress(FileNotFoundError):
        if not is_current(file):  # it was rewritten, and the note is of the new file
            return []
        if synced is not None and size < synced:
            return [f"{path} is cut short: it has {size} of its {synced} bytes"]
        # An archive from before there were notes. Unlike a live log, it was synced after every addition.
        if synced is None and path.name.startswith("archive-") and position != size:
            return [f"{path} is cut short: it ends within a record"]
    return []


def repair(path: Path) -> list[str]:
    """Leave only the whole records in a log, and report what is lost. Nobody else may be writing it."""
    if not path.exists():
        write_log(path)
        return [f"{path} is missing. The store goes on without what it held"]
    with writing_to(path), OpenFile(path, "r+") as file:
        end = len(MAGIC)
        losses = []
        for found in records(file, verify=True):
            end = found.end
            if isinstance(found, Damage):
                losses.append(str(found))
        cut = lost_end(file, end)
        outcome = "The store goes on with its whole records"
        if losses:
            copy = shutil.copyfile(path, path.with_suffix(f".damaged-{time.time_ns()}"))
            fsync(copy)
            outcome += f", and {copy} keeps the file as it was"
            write_log(path, (found.change() for found in records(file, verify=True) if isinstance(found, Record)))
        else:
            if cut:
                forget_synced(path)
            file.truncate(end)  # half a record, which a crash may leave
            os.pwrite(file.fileno(), MAGIC, 0)
    return [f"{summary(losses + cut)}. {outcome}"] if losses or cut else []


def warn_of(losses: list[str]) -> None:
    for loss in losses:
        logger.warning("%s", loss)


def summary(losses: list[str], most: int = 10) -> str:
    more = [f"and {len(losses) - most} more"] if len(losses) > most else []
    return "; ".join(losses[:most] + more)
