"""A sandbox's processes and their memory, as /proc shows them from outside it."""

# ruff: noqa: PTH123, PTH208
import os

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def process_tree(first: int, spared: frozenset[int] = frozenset()) -> dict[int, list[str]]:
    """A process and its descendants, each with its threads' folders. Those `spared` are left out with their own."""
    pids = [first]
    tree = {}
    for pid in pids:
        try:
            tree[pid] = [f"/proc/{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]
        except (FileNotFoundError, ProcessLookupError):
            continue
        children = (int(child) for thread in tree[pid] for child in _read(f"{thread}/children").split())
        pids += [child for child in children if child not in spared]
    return tree


def thread_count(tree: dict[int, list[str]]) -> int:
    return sum(map(len, tree.values()))


def uses_more_memory(tree: dict[int, list[str]], limit: int) -> bool:
    """Whether some processes together pass `limit` bytes. Counting shared pages once is slow, so it is done last."""
    return sum(map(_resident, tree.values())) > limit and sum(map(_proportional, tree.values())) > limit


def _resident(threads: list[str]) -> int:
    for thread in threads:  # one that has ended reports nothing
        sizes = _read(f"{thread}/statm").split()
        if sizes and int(sizes[1]):
            return int(sizes[1]) * _PAGE_BYTES
    return 0


def _proportional(threads: list[str]) -> int:
    for thread in threads:
        if kilobytes := _read(f"{thread}/smaps_rollup").partition(b"\nPss:")[2].split():
            return int(kilobytes[0]) * 1024
    return 0


def _read(path: str) -> bytes:
    """A file in /proc, or nothing if its task has ended."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
