"""An append-only file of checksummed records. docs/store.md describes the format."""

import json
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any, Self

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
_CHUNK = 2**20


class DamagedRecord(StoreError):
    """A record is all there, but does not match its checksum."""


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


class LogWriter:
    def __init__(self, path: Path, file: FileIO, size: int) -> None:
        self.path, self._file, self.size = path, file, size

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(path, FileIO(path, "r+"), path.stat().st_size)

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


def scan(file: FileIO, partition: str | None = None, start: int = len(MAGIC)) -> Iterator[tuple[Change, int, int]]:
    """Each whole record (of one partition, if given) with its start and end. Its cells point into the file."""
    for header, payload_sum, record, payload, end in headers(file, start):
        if partition in (None, header["partition"]):
            checksum = 0
            for position in range(payload, end, _CHUNK):
                checksum = crc32(os.pread(file.fileno(), min(_CHUNK, end - position), position), checksum)
            _check(file, record, checksum, payload_sum)
            yield _decode(header, file, payload), record, end


def headers(file: FileIO, start: int = len(MAGIC)) -> Iterator[tuple[dict[str, Any], int, int, int, int]]:
    """Each whole record's header, its payload's checksum, and where the record starts, its payload starts and both end.

    No payload is read."""
    if (magic := os.pread(file.fileno(), len(MAGIC), 0)) != MAGIC:
        if MAGIC.startswith(magic):
            return
        raise StoreError(f"{file.name} is not a log that this version of agentrl reads: it starts with {magic!r}")
    size = os.fstat(file.fileno()).st_size
    while len(prefix := os.pread(file.fileno(), _PREFIX, start)) == _PREFIX:
        header_size, payload_size, header_sum, payload_sum = _FRAME.unpack_from(prefix)
        _check(file, start, crc32(prefix[: _FRAME.size]), *_CHECKSUM.unpack_from(prefix, _FRAME.size))
        payload = start + _PREFIX + header_size
        if (end := payload + payload_size) > size:
            return
        header = os.pread(file.fileno(), header_size, start + _PREFIX)
        _check(file, start, crc32(header), header_sum)
        yield json.loads(header.decode()), payload_sum, start, payload, end
        start = end


def record_within(file: FileIO, start: int, stop: int) -> int | None:
    """The first record between two positions, found without reading up to it.

    A payload that itself holds a log would mislead this, so it is only good for a preview."""
    data = os.pread(file.fileno(), stop - start, start)
    at = _PREFIX - 1
    while (at := data.find(b'{"partition": ', at + 1)) >= 0:
        if _CHECKSUM.pack(crc32(data[at - _PREFIX : at - _CHECKSUM.size])) == data[at - _CHECKSUM.size : at]:
            return start + at - _PREFIX
    return None


def load(cells: Cells) -> Cells:
    """Read cells that point into a log."""
    return {name: _load(cell) for name, cell in cells.items()}


def _load(cell: Cell) -> Cell:
    form, file, start, stop = cell
    with open(file.fileno(), "rb", closefd=False) as reader:  # unlike pread, this reads past 2 GiB at once
        reader.seek(start)
        return form, reader.read(stop - start), 0, stop - start


def _check(file: FileIO, start: int, checksum: int, expected: int) -> None:
    if checksum != expected:
        raise DamagedRecord(f"the record at byte {start} of {file.name} is damaged")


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


def _decode(fields: dict[str, Any], file: FileIO, payload: int) -> Change:
    rows = [
        {name: ((dtype, tuple(shape), ragged), file, 0, size) for name, (dtype, shape, ragged, size) in cells.items()}
        for cells in fields["rows"]
    ]
    return Change(**fields)._replace(rows=laid_out(rows, file, payload), acked=tuple(fields["acked"]))
