"""A store's folder: which logs it holds, who may write them, and how rows move when the number of shards changes."""

import json
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

from filelock import BaseFileLock, FileLock, Timeout

from agentrl.errors import ConfigError
from agentrl.store.atomic import fsync, replacing
from agentrl.store.cells import OpenFile
from agentrl.store.log import MAGIC, Record, forget_synced, records, write_log, writing_to
from agentrl.store.repair import repair, warn_of
from agentrl.store.table import Table

FORMAT = 2
"""Format 1 is the same without rows that hold a tree of segments, or an image as its file."""
_MANIFEST = "store.json"
_SHARD_EXIT_SECONDS = 60  # the shards of a killed driver live on for a moment


@dataclass(frozen=True, kw_only=True)
class StoreConfig:
    folder: Path | None
    shards: int
    capacity: int | None
    retention: int | None

    def __post_init__(self) -> None:
        for name in ("shards", "capacity", "retention"):
            if (value := vars(self)[name]) is not None and value < 1:
                raise ConfigError(f"the store's {name} must be at least 1, not {value}")


def shard_of(key: str, shards: int) -> int:
    # CRC is linear, so similar keys would share low bits. The multiplication mixes them into the high ones.
    return (crc32(key.encode(errors="surrogatepass")) * 0x9E3779B1 & 0xFFFFFFFF) * shards >> 32


def live_logs(folder: Path, shards: int) -> list[Path]:
    return [folder / f"live-{index}-of-{shards}.log" for index in range(shards)]


def shard_count(folder: Path) -> int:
    """The number of shards, from the names of the live logs. The manifest decides if those name two numbers."""
    path = folder / _MANIFEST
    manifest = {}
    with suppress(OSError, ValueError, TypeError):
        manifest = dict(json.loads(path.read_bytes()))
    if (version := manifest.get("format", FORMAT)) not in (1, FORMAT):
        raise ConfigError(f"{path} has store format {version}; this agentrl reads up to format {FORMAT}")
    endings = {log.stem.rpartition("-")[2] for log in folder.glob("live-*-of-*.log")}
    counts = {int(ending) for ending in endings if ending.isdecimal()}
    if len(counts) == 1:
        return counts.pop()
    if "shards" not in manifest:
        raise ConfigError(f"{folder} holds no store: {path} is missing or damaged")
    return manifest["shards"]


def lock(path: Path, timeout: float = _SHARD_EXIT_SECONDS) -> BaseFileLock:
    try:
        return FileLock(path.with_suffix(".lock"), thread_local=False).acquire(timeout=timeout).lock
    except Timeout:
        raise ConfigError(f"the store in {path.parent} is in use by another run") from None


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
                warn_of(repair(path))
        if before != shards:
            _reshard(folder, before, shards)
        # The manifest changes after the new logs and before the old ones go, so a crash leaves one layout whole.
        manifest = json.dumps({"format": FORMAT, "shards": shards}).encode()
        if not (folder / _MANIFEST).exists() or (folder / _MANIFEST).read_bytes() != manifest:
            with replacing(folder / _MANIFEST) as draft:
                draft.write_bytes(manifest)
            fsync(folder.parent)
        for stale in {*folder.glob("live-*-of-*.log")} - {*live_logs(folder, shards)}:
            forget_synced(stale)
            stale.unlink()
        on_error.pop_all()
    return held


def replay(path: Path, table: Table) -> list[str]:
    """Repair a log, apply it to `table`, and report what is lost. The cells point into the file."""
    losses = repair(path)
    for found in records(OpenFile(path)):
        if isinstance(found, Record):
            table.apply(found.change())
    return losses


def _reshard(folder: Path, before: int, after: int) -> None:
    table = Table()
    with ExitStack() as locks:
        for path in live_logs(folder, before):
            locks.callback(lock(path).release)
            warn_of(replay(path, table))
        for index, path in enumerate(live_logs(folder, after)):
            write_log(path, (change for change in table.changes() if shard_of(change.keys[0], after) == index))
