"""An append-only file of checksummed records. docs/store.md describes the format."""

import json
import os
import re
import secrets
import struct
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from agentrl.store.atomic import fsync, replacing
from agentrl.store.cells import OpenFile, Scattered, StoreError, laid_out
from agentrl.store.table import Change

try:
    from zlib_ng.zlib_ng import crc32  # the same checksum, several times faster
except ImportError:
    from zlib import crc32  # type: ignore[assignment, unused-ignore]

MAGIC = b"agentrl store 1\n"
ROOM_SECONDS = 60
"""A room that no put has claimed by then counts as waste: its client may have died or given up."""
_FRAME = struct.Struct("<IQII")  # sizes of the header and the payload, then their checksums
_CHECKSUM = struct.Struct("<I")  # of the frame, so that a damaged size is never mistaken for a torn tail
_PREFIX = _FRAME.size + _CHECKSUM.size
_HEADER_START = b'{"partition": '
_CHUNK = 2**20
_MOST_PARTS = 1024  # in one call of pwritev


class Record(NamedTuple):
    """A record whose header is whole. Its payload begins at `payload`, and has not been read."""

    file: OpenFile
    header: dict[str, Any]
    start: int
    payload: int
    end: int

    def change(self) -> Change:
        """What the record says. The cells point into the file."""
        rows = [
            {name: ((dtype, tuple(shape), ragged), None, 0, size) for name, (dtype, shape, ragged, size) in row.items()}
            for row in self.header["rows"]
        ]
        cells = laid_out(rows, self.file, self.payload)
        return Change(**self.header)._replace(rows=cells, acked=tuple(self.header["acked"]))


class Damage(NamedTuple):
    """A stretch of a log that fails its checksums."""

    file: OpenFile
    start: int
    end: int

    def __str__(self) -> str:
        return f"{self.file.name} is damaged between bytes {self.start} and {self.end}"


class Room(NamedTuple):
    """A stretch of a log that is set aside for the payload of a later record. See `rooms.py`."""

    path: Path
    label: bytes
    """The bytes just before it. They are random, and so tell this log from a later one of its name."""
    start: int
    end: int
    checksum: int = 0
    node: str = ""
    """The Ray node that it may be used from."""


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot write to {path}: {error.strerror}. What was stored before is intact") from error


def write_log(path: Path, changes: Iterable[Change] = ()) -> None:
    with writing_to(path), replacing(path) as draft, draft.open("wb") as file:
        file.write(MAGIC)
        for change in changes:
            file.writelines(_encode(change))
        forget_synced(path)  # the new log may be shorter


def synced_size(path: Path) -> int | None:
    """How much of a log was on the disk at its last sync. None if its `.size` note is missing or damaged."""
    with suppress(OSError, ValueError):
        note = path.with_suffix(".size").read_bytes()
        size = int(note.partition(b" ")[0])
        if note == _note(size):
            return size
    return None


def forget_synced(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.with_suffix(".size").unlink()
        fsync(path.parent)


def _note(size: int) -> bytes:
    return b"%020d %08x\n" % (size, crc32(b"%d" % size))


class LogWriter:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._open()

    def _open(self) -> None:
        self.file = OpenFile(self.path, "r+")
        self.size = self.path.stat().st_size
        self.rooms: dict[bytes, tuple[int, float]] = {}
        """The size and the time of each room that no record points at yet, by its label."""

    def awaited_bytes(self) -> int:
        """Those of the rooms whose puts are still expected."""
        return sum(size for size, since in self.rooms.values() if time.monotonic() - since < ROOM_SECONDS)

    def sync(self) -> None:
        """Flush the log, and note its size beside it. The note tells a log that was cut from one that a crash tore."""
        with writing_to(self.path):
            fsync(self.path)
            fsync(self.path.parent)
        note = self.path.with_suffix(".size")
        # A note that lags behind claims less than is true, so it needs no sync, and a full disk does no harm.
        with suppress(OSError):
            note.touch()
            with note.open("r+b") as file:  # in place, so that it is never empty
                file.write(_note(self.size))

    def rewrite(self, changes: Iterable[Change]) -> None:
        """Replace the log with one that holds only these changes."""
        try:
            write_log(self.path, changes)
        finally:  # an interrupt may follow the rename, and what went into the old file after that would be lost
            if not is_current(self.file):
                self._open()

    def append(self, change: Change, payload: Any = None) -> None:
        """Hand a whole record to the kernel, or raise and leave the file as it was.

        `payload` holds the cells back to back, or is a `Room` that does. Without it, each has its own buffer."""
        with self._whole_or_absent():
            self.size = write_at(self.file, _encode(change, payload), self.size)
        if isinstance(payload, Room):
            del self.rooms[payload.label]

    def reserve(self, size: int) -> Room:
        """Append a record that changes nothing, and has this many bytes that no checksum covers."""
        label = _head(Change(secrets.token_hex(16), [], [], [])._asdict() | {"payload": (0, 0)}, size, 0)
        with self._whole_or_absent():
            start = write_at(self.file, [label], self.size)
            os.posix_fallocate(self.file.fileno(), start, size)  # so that a full disk is met here
            self.size = start + size
        self.rooms[label] = (size, time.monotonic())
        return Room(self.path, label, start, self.size)

    @contextmanager
    def _whole_or_absent(self) -> Iterator[None]:
        with writing_to(self.path):
            try:
                yield
            except BaseException:
                with suppress(OSError):  # the next record starts at `size` and overwrites the stump anyway
                    self.file.truncate(self.size)
                raise


def write_at(file: OpenFile, parts: list[Any], position: int) -> int:
    """Write buffers of bytes back to back. Returns where they end."""
    waiting = deque(memoryview(part) for part in parts if len(part))
    while waiting:
        written = os.pwritev(file.fileno(), list(islice(waiting, _MOST_PARTS)), position)
        position += written
        while waiting and written >= len(waiting[0]):
            written -= len(waiting.popleft())
        if written:
            waiting[0] = waiting[0][written:]
    return position


def checksum_of(parts: Iterable[Any]) -> int:
    checksum = 0
    for part in parts:
        checksum = crc32(part, checksum)
    return checksum


def is_current(file: OpenFile) -> bool:
    """Whether the file's name still leads to it. Raises FileNotFoundError if it was deleted."""
    return os.path.samestat(Path(file.name).stat(), os.fstat(file.fileno()))


def records(file: OpenFile, start: int = 0, *, verify: bool = False) -> Iterator[Record | Damage]:
    """Each record from `start` on, and the damage between them, up to any half-written record at the end.

    Payloads are read only with `verify`, which reports a record with a damaged one as damage."""
    size = os.fstat(file.fileno()).st_size
    if start == 0:
        magic = os.pread(file.fileno(), len(MAGIC), 0)
        start = len(MAGIC)
        if not MAGIC.startswith(magic):
            if re.fullmatch(rb"agentrl store \d\n", magic) and size > start and next_record(file, start) == size:
                raise StoreError(
                    f"{file.name} is not a log that this version of agentrl reads: it starts with {magic!r}"
                )
            yield Damage(file, 0, start)
    while len(prefix := os.pread(file.fileno(), _PREFIX, start)) == _PREFIX:
        if not _is_frame(prefix):
            end = next_record(file, start + 1)
            yield Damage(file, start, end)
            start = end
            continue
        header_size, payload_size, header_sum, payload_sum = _FRAME.unpack_from(prefix)
        payload = start + _PREFIX + header_size
        if (end := payload + payload_size) > size:
            return
        header = os.pread(file.fileno(), header_size, start + _PREFIX)
        fields = json.loads(header.decode()) if crc32(header) == header_sum else {}
        payload, stop = fields.pop("payload", (payload, end))
        if fields and (not verify or checksum_of(_chunks(file, payload, stop)) == payload_sum):
            yield Record(file, fields, start, payload, end)
        else:
            yield Damage(file, start, end)
        start = end


def next_record(file: OpenFile, start: int) -> int:
    """Search for the first record at or after `start`. Without one, give the file's size."""
    size = os.fstat(file.fileno()).st_size
    for position in range(start, size, _CHUNK):
        data = os.pread(file.fileno(), _CHUNK + _PREFIX + len(_HEADER_START), position)
        at = _PREFIX - 1
        while (at := data.find(_HEADER_START, at + 1)) >= 0:
            if _is_frame(data[at - _PREFIX : at]):
                return position + at - _PREFIX
    return size


def _chunks(file: OpenFile, start: int, end: int) -> Iterator[bytes]:
    return (os.pread(file.fileno(), min(_CHUNK, end - at), at) for at in range(start, end, _CHUNK))


def _is_frame(prefix: bytes) -> bool:
    return _CHECKSUM.pack(crc32(prefix[: _FRAME.size])) == prefix[_FRAME.size :]


def _encode(change: Change, payload: Any = None) -> list[Any]:
    rows = [{name: (*form, stop - start) for name, (form, _, start, stop) in cells.items()} for cells in change.rows]
    fields = change._asdict() | {"rows": rows}
    if isinstance(payload, Room):
        return [_head(fields | {"payload": (payload.start, payload.end)}, 0, payload.checksum)]
    payload = Scattered.of(change.rows) if payload is None else payload
    parts = list(payload.values()) if isinstance(payload, Scattered) else [payload]
    return [_head(fields, sum(map(len, parts)), checksum_of(parts)), *parts]


def _head(fields: dict[str, Any], payload_size: int, payload_checksum: int) -> bytes:
    """All of a record that comes before its payload."""
    header = json.dumps(fields).encode()
    frame = _FRAME.pack(len(header), payload_size, crc32(header), payload_checksum)
    return frame + _CHECKSUM.pack(crc32(frame)) + header
