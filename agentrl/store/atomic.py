"""Replacing and deleting a file or folder so that not even a power loss leaves half of it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(target: Path, draft_name: str | None = None) -> Iterator[Path]:
    """Give the path of a draft to write. When the block ends, the draft is synced and becomes `target` in one step."""
    draft = target.with_name(draft_name or f".{target.name}.draft")
    replaced = target.with_name(".replaced")
    try:
        discard(draft)
        yield draft
        for path in (*draft.rglob("*"), draft):
            fsync(path)
        if target.is_dir():
            discard(replaced)
            target.rename(replaced)  # deleting takes long, so that waits until the new one is in place
        draft.replace(target)
        fsync(target.parent)
        if target.is_dir():
            discard(replaced)
    finally:
        discard(draft)


def discard(path: Path) -> None:
    """Delete a file or folder. A folder is renamed first, so that a crash never leaves half of it under its name."""
    if path.is_dir():
        trash = path.with_name(".trash")
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(path.rename(trash))
    else:
        path.unlink(missing_ok=True)
