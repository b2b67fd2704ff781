"""A store's folder: which logs it holds, who may write them, and how rows move when the number of shards changes."""

import json
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path
from zlib import crc32

from filelock import BaseFileLock, FileLock, Timeout

from agentrl.errors import ConfigError
from agentrl.store.log import MAGIC, DamagedRecord, fsync, load, replacing, scan, write_log, writing_to
from agentrl.store.table import Table

FORMAT = 1
_MANIFEST = "store.json"
_SHARD_EXIT_SECONDS = 60  # the shards of a killed driver live on for a moment

logger = logging.getLogger(__name__)


def shard_of(key: str, shards: int) -> int:
    # CRC is linear, so similar keys would share low bits. The multiplication mixes them into the high ones.
    return (crc32(key.encode(errors="surrogatepass")) * 0x9E3779B1 & 0xFFFFFFFF) * shards >> 32


def live_logs(folder: Path, shards: int) -> list[Path]:
    return [folder / f"live-{index}-of-{shards}.log" for index in range(shards)]


def shard_count(folder: Path) -> int:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{folder} holds no store: {error}") from error
    if manifest.get("format") != FORMAT:
        raise ConfigError(f"{folder} has store format {manifest.get('format')}; this agentrl reads format {FORMAT}")
    return manifest["shards"]


def lock(path: Path, timeout: float = _SHARD_EXIT_SECONDS) -> BaseFileLock:
    try:
        held = FileLock(path.with_suffix(".lock"), thread_local=False)
        held.acquire(timeout=timeout)
    except Timeout:
        raise ConfigError(f"the store in {path.parent} is in use by another run") from None
    return held


def claim(folder: Path, shards: int) -> BaseFileLock:
    """Become the folder's only writer, and lay it out for this number of shards."""
    with writing_to(folder), ExitStack() as on_error:
        folder.mkdir(parents=True, exist_ok=True)
        held = lock(folder / _MANIFEST, timeout=0)
        on_error.callback(held.release)
        used = (folder / _MANIFEST).exists() or any(log.stat().st_size > len(MAGIC) for log in folder.glob("*.log"))
        before = shard_count(folder) if used else 0
        if before != shards:
            _reshard(folder, before, shards)
        for stale in {*folder.glob("live-*-of-*.log")} - {*live_logs(folder, shards)}:
            stale.unlink()
        on_error.pop_all()
    return held


@contextmanager
def recovered(path: Path, table: Table) -> Iterator[None]:
    """Replay a log into `table` and cut off its torn tail. Inside the block, the cells can be loaded from the file."""
    with writing_to(path), FileIO(path, "r+") as file:
        whole = len(MAGIC)
        try:
            for change, _, whole in scan(file):  # noqa: B007
                table.apply(change)
        except DamagedRecord as error:
            # A power loss can leave this in the part that was never synced. So can a failing disk, anywhere.
            copy = shutil.copyfile(path, path.with_suffix(f".damaged-{time.time_ns()}"))
            fsync(copy)
            logger.warning("%s. The store goes on without it and what follows; %s keeps it all", error, copy)
        file.truncate(whole)
        os.pwrite(file.fileno(), MAGIC, 0)
        yield


def _reshard(folder: Path, before: int, after: int) -> None:
    """The manifest changes last, so a crash leaves the old layout whole."""
    table = Table()
    with ExitStack() as stack:
        for path in live_logs(folder, before):
            stack.callback(lock(path).release)
            stack.enter_context(recovered(path, table))
        for index, path in enumerate(live_logs(folder, after)):
            own = (change for change in table.changes() if shard_of(change.keys[0], after) == index)
            write_log(path, (change._replace(rows=[load(change.rows[0])]) for change in own))
        fsync(folder)
        with replacing(folder / _MANIFEST) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "shards": after}))
        fsync(folder)
        fsync(folder.parent)
