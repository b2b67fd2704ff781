"""Noticing what a log has lost, and making it fit to be written again."""

import os
import shutil
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

from agentrl.store.log import (
    MAGIC,
    Damage,
    Record,
    forget_synced,
    fsync,
    load,
    records,
    synced_size,
    verified,
    write_log,
    writing_to,
)


def lost_end(file: FileIO, position: int) -> list[str]:
    """A report if the log was cut short. `position` is where its last record ended when it was read."""
    path = Path(file.name)
    synced = synced_size(path)
    status = os.fstat(file.fileno())
    with suppress(FileNotFoundError):
        if not os.path.samestat(status, path.stat()):  # it was rewritten, and the note is of the new file
            return []
        if synced is not None and status.st_size < synced:
            return [f"{path} is cut short: it has {status.st_size} of its {synced} bytes"]
        # An archive from before there were notes. Unlike a live log, it was synced after every addition.
        if synced is None and path.name.startswith("archive-") and position != status.st_size:
            return [f"{path} is cut short: it ends within a record"]
    return []


def repair(path: Path) -> list[str]:
    """Leave only the whole records in a log, and report what is lost. Nobody else may be writing it."""
    if not path.exists():
        write_log(path)
        return [f"{path} is missing. The store goes on without what it held"]
    with writing_to(path), FileIO(path, "r+") as file:
        end = len(MAGIC)
        losses = []
        for found in records(file):
            end = found.end
            if isinstance(damage := verified(file, found), Damage):
                losses.append(damage.report(file))
        cut = lost_end(file, end)
        outcome = "The store goes on with its whole records"
        if losses:
            copy = shutil.copyfile(path, path.with_suffix(f".damaged-{time.time_ns()}"))
            fsync(copy)
            outcome += f", and {copy} keeps the file as it was"
            checked = (verified(file, found) for found in records(file))
            changes = (found.change(file) for found in checked if isinstance(found, Record))
            write_log(path, (change._replace(rows=[load(row) for row in change.rows]) for change in changes))
        else:
            if cut:
                forget_synced(path)
            file.truncate(end)  # half a record, which a crash may leave
            os.pwrite(file.fileno(), MAGIC, 0)
    return [f"{summary(losses + cut)}. {outcome}"] if losses or cut else []


def summary(losses: list[str], most: int = 10) -> str:
    more = [f"and {len(losses) - most} more"] if len(losses) > most else []
    return "; ".join(losses[:most] + more)
