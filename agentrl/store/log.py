"""An append-only file of checksummed records. docs/store.md describes the format."""

import json
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple, Self

from agentrl.store.cells import Cell, Cells, Scattered, StoreError, laid_out
from agentrl.store.table import Change

try:
    from zlib_ng.zlib_ng import crc32  # the same checksum, several times faster
except ImportError:
    from zlib import crc32  # type: ignore[assignment, unused-ignore]

MAGIC = b"agentrl store 1\n"
_FRAME = struct.Struct("<IQII")  # sizes of the header and the payload, then their checksums
_CHECKSUM = struct.Struct("<I")  # of the frame, so that a damaged size is never mistaken for a torn tail
_PREFIX = _FRAME.size + _CHECKSUM.size
_HEADER_START = b'{"partition": '
_CHUNK = 2**20


class Record(NamedTuple):
    """A record whose header is whole. Its payload has not been read."""

    header: dict[str, Any]
    start: int
    payload: int
    end: int
    checksum: int

    def change(self, file: FileIO) -> Change:
        """What the record says. The cells point into the file."""
        rows = [
            {name: ((dtype, tuple(shape), ragged), file, 0, size) for name, (dtype, shape, ragged, size) in row.items()}
            for row in self.header["rows"]
        ]
        return Change(**self.header)._replace(
            rows=laid_out(rows, file, self.payload), acked=tuple(self.header["acked"])
        )


class Damage(NamedTuple):
    """A stretch of a log that fails its checksums."""

    start: int
    end: int

    def report(self, file: FileIO) -> str:
        return f"{file.name} is damaged between bytes {self.start} and {self.end}"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot write to {path}: {error.strerror}. What was stored before is intact") from error


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a draft to write, which then becomes `path` in one step. Not even a power loss leaves half of it there."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with writing_to(path):
            yield draft
            fsync(draft)
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_log(path: Path, changes: Iterable[Change] = ()) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(MAGIC)
        for change in changes:
            file.writelines(_encode(change))
        forget_synced(path)  # the new log may be shorter


def note_synced(path: Path, size: int) -> None:
    """Write beside a log how much of it is on the disk. This tells a log that was cut from one that a crash tore."""
    note = path.with_suffix(".size")
    # A note that lags behind claims less than is true, so it needs no sync, and a full disk does no harm.
    with suppress(OSError):
        note.touch()
        with note.open("r+b") as file:  # in place, so that it is never empty
            file.write(_note(size))


def synced_size(path: Path) -> int | None:
    """None if the log has no note, or a damaged one."""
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
    def __init__(self, path: Path, file: FileIO, size: int) -> None:
        self.path, self._file, self.size = path, file, size

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(path, FileIO(path, "r+"), path.stat().st_size)

    def sync(self) -> None:
        with writing_to(self.path):
            fsync(self.path)
            fsync(self.path.parent)
        note_synced(self.path, self.size)

    def is_replaced(self) -> bool:
        return not os.path.samestat(self.path.stat(), os.fstat(self._file.fileno()))

    def append(self, change: Change, payload: Any = None) -> None:
        """Hand a whole record to the kernel, or raise and leave the file as it was.

        `payload` holds the cells back to back. Without it, each is written from its own buffer."""
        parts, end = _encode(change, payload), self.size
        with writing_to(self.path):
            try:
                for part in parts:
                    while part:
                        written = os.pwrite(self._file.fileno(), part, end)
                        part, end = part[written:], end + written
            except BaseException:
                with suppress(OSError):  # the next record starts at `size` and overwrites the stump anyway
                    self._file.truncate(self.size)
                raise
        self.size = end

    def close(self) -> None:
        self._file.close()


def records(file: FileIO, start: int = 0) -> Iterator[Record | Damage]:
    """Each record from `start` on, and the damage between them. It ends at half a record. No payload is read."""
    size = os.fstat(file.fileno()).st_size
    if start == 0:
        magic = os.pread(file.fileno(), len(MAGIC), 0)
        start = len(MAGIC)
        if not MAGIC.startswith(magic):
            if re.fullmatch(rb"agentrl store \d\n", magic) and size > start and next_record(file, start) == size:
                raise StoreError(
                    f"{file.name} is not a log that this version of agentrl reads: it starts with {magic!r}"
                )
            yield Damage(0, start)
    while len(prefix := os.pread(file.fileno(), _PREFIX, start)) == _PREFIX:
        if not _is_frame(prefix):
            end = next_record(file, start + 1)
            yield Damage(start, end)
            start = end
            continue
        header_size, payload_size, header_sum, payload_sum = _FRAME.unpack_from(prefix)
        payload = start + _PREFIX + header_size
        if (end := payload + payload_size) > size:
            return
        header = os.pread(file.fileno(), header_size, start + _PREFIX)
        if crc32(header) == header_sum:
            yield Record(json.loads(header.decode()), start, payload, end, payload_sum)
        else:
            yield Damage(start, end)
        start = end


def verified(file: FileIO, found: Record | Damage) -> Record | Damage:
    """The record if its payload matches its checksum, else the damage."""
    if isinstance(found, Damage):
        return found
    checksum = 0
    for position in range(found.payload, found.end, _CHUNK):
        checksum = crc32(os.pread(file.fileno(), min(_CHUNK, found.end - position), position), checksum)
    return found if checksum == found.checksum else Damage(found.start, found.end)


def next_record(file: FileIO, start: int) -> int:
    """Search for the first record at or after `start`. Without one, give the file's size."""
    size = os.fstat(file.fileno()).st_size
    for position in range(start, size, _CHUNK):
        data = os.pread(file.fileno(), _CHUNK + _PREFIX + len(_HEADER_START), position)
        at = _PREFIX - 1
        while (at := data.find(_HEADER_START, at + 1)) >= 0:
            if _is_frame(data[at - _PREFIX : at]):
                return position + at - _PREFIX
    return size


def load(cells: Cells) -> Cells:
    """Read cells that point into a log."""
    return {name: _load(cell) for name, cell in cells.items()}


def _load(cell: Cell) -> Cell:
    form, file, start, stop = cell
    with open(file.fileno(), "rb", closefd=False) as reader:  # unlike pread, this reads past 2 GiB at once
        reader.seek(start)
        return form, reader.read(stop - start), 0, stop - start


def _is_frame(prefix: bytes) -> bool:
    return _CHECKSUM.pack(crc32(prefix[: _FRAME.size])) == prefix[_FRAME.size :]


def _encode(change: Change, payload: Any = None) -> list[memoryview]:
    payload = Scattered.of(change.rows) if payload is None else payload
    parts = payload.values() if isinstance(payload, Scattered) else [payload]
    size, checksum = sum(map(len, parts)), 0
    for part in parts:
        checksum = crc32(part, checksum)
    rows = [{name: (*form, stop - start) for name, (form, _, start, stop) in cells.items()} for cells in change.rows]
    header = json.dumps(change._asdict() | {"rows": rows}).encode()
    frame = _FRAME.pack(len(header), size, crc32(header), checksum)
    return [memoryview(part) for part in (frame + _CHECKSUM.pack(crc32(frame)) + header, *parts)]
