"""A store's folder: which logs it holds, who may write them, and how rows move when the number of shards changes."""

import json
import logging
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path
from zlib import crc32

from filelock import BaseFileLock, FileLock, Timeout

from agentrl.errors import ConfigError
from agentrl.store.log import MAGIC, Record, forget_synced, fsync, load, records, replacing, write_log, writing_to
from agentrl.store.repair import repair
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
    """The names of the live logs say it. Only while logs of two layouts are there does the manifest decide."""
    path = folder / _MANIFEST
    manifest = {}
    with suppress(OSError, ValueError, TypeError):
        manifest = dict(json.loads(path.read_bytes()))
    if (version := manifest.get("format", FORMAT)) != FORMAT:
        raise ConfigError(f"{path} has store format {version}; this agentrl reads format {FORMAT}")
    endings = {log.stem.rpartition("-")[2] for log in folder.glob("live-*-of-*.log")}
    counts = {int(ending) for ending in endings if ending.isdecimal()}
    if len(counts) == 1:
        return counts.pop()
    if "shards" not in manifest:
        raise ConfigError(f"{folder} holds no store: {path} is missing or damaged")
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
        for path in live_logs(folder, before):
            if not path.exists():  # a shard cannot tell this from a folder that its node does not see
                logger.warning("%s", *repair(path))
        if before != shards:
            _reshard(folder, before, shards)
        # The manifest changes after the new logs and before the old ones go, so a crash leaves one layout whole.
        manifest = json.dumps({"format": FORMAT, "shards": shards}).encode()
        if not (folder / _MANIFEST).exists() or (folder / _MANIFEST).read_bytes() != manifest:
            with replacing(folder / _MANIFEST) as draft:
                draft.write_bytes(manifest)
            fsync(folder)
            fsync(folder.parent)
        for stale in {*folder.glob("live-*-of-*.log")} - {*live_logs(folder, shards)}:
            forget_synced(stale)
            stale.unlink()
        on_error.pop_all()
    return held


def replay(file: FileIO, table: Table) -> None:
    """Apply a repaired log to `table`. The cells point into the file."""
    for found in records(file):
        if isinstance(found, Record):
            table.apply(found.change(file))


def _reshard(folder: Path, before: int, after: int) -> None:
    table = Table()
    with ExitStack() as stack:
        for path in live_logs(folder, before):
            stack.callback(lock(path).release)
            for loss in repair(path):
                logger.warning("%s", loss)
            replay(stack.enter_context(FileIO(path)), table)
        for index, path in enumerate(live_logs(folder, after)):
            own = (change for change in table.changes() if shard_of(change.keys[0], after) == index)
            write_log(path, (change._replace(rows=[load(change.rows[0])]) for change in own))
        fsync(folder)
