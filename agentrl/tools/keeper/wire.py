"""Messages between agentrl and a keeper, which run on the same interpreter and trust each other."""

import marshal
import os


def encode(message: object) -> bytes:
    data = marshal.dumps(message)  # type: ignore[arg-type]
    return len(data).to_bytes(8) + data


def receive(descriptor: int) -> tuple:
    """The next message. Raises EOFError if the other side has gone."""
    size = int.from_bytes(_read(descriptor, 8))
    return marshal.loads(_read(descriptor, size))


def _read(descriptor: int, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        part = os.read(descriptor, min(size - len(data), 2**20))
        if not part:
            raise EOFError
        data += part
    return data
