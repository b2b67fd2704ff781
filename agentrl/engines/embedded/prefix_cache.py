"""Which tokens the cache holds, and where: one prefix tree, cut into pages.

A page holds consecutive tokens of one branch, so attention can read it whole. A branch that parts in the middle of a
page goes on in a page of its own, and nothing is ever copied. Slot `page * page_size + offset` is one token's place.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

SCRATCH = 0
"""The page that padding points at. It never holds a token."""


@dataclass(eq=False)
class CachePage:
    index: int
    parent: "CachePage | None" = None
    offset: int = 0
    """How many of the parent's tokens come before this page's."""
    keys: list[int] = field(default_factory=list)
    children: dict[tuple[int, int], "CachePage"] = field(default_factory=dict)
    """By offset and first key."""
    holders: int = 0


class Path:
    """The way from the root to a sequence's latest token. It grows in place, so a step costs the same at any length."""

    def __init__(self, longest: int) -> None:
        self.pages: list[CachePage] = []
        self.table = np.empty((3, 0), np.int32)
        """For each page: its index, how many of its tokens are on the path, and the depth of the first."""
        self._slots = np.empty(longest, np.int64)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def slots(self) -> np.ndarray:
        return self._slots[: self._length]

    def add(self, page: CachePage, count: int, page_size: int) -> None:
        """Go on by the next `count` tokens of `page`."""
        if not self.pages or page is not self.pages[-1]:
            self.pages.append(page)
            self.table = np.hstack([self.table, np.array([[page.index], [0], [self._length]], np.int32)])
        first = page.index * page_size + int(self.table[1, -1])
        self._slots[self._length : self._length + count] = np.arange(first, first + count)
        self.table[1, -1] += count
        self._length += count


class PrefixCache:
    """A page stays while a path holds it, and afterwards until its room is needed."""

    def __init__(self, pages: int, page_size: int, on_evict: Callable[[range], None]) -> None:
        """`on_evict` is told the slots of each page that goes."""
        self.pages = pages
        self.page_size = page_size
        self._on_evict = on_evict
        self.clear()

    def clear(self) -> None:
        self.highest_page = SCRATCH
        self._root = CachePage(SCRATCH)
        self._unheld: OrderedDict[CachePage, None] = OrderedDict()
        """In the order of eviction. A path is released from its end, so a page comes after all its children."""

    def matches(self, path: Path, keys: list[int]) -> Iterator[tuple[CachePage, int]]:
        """The pages in which `keys` go on after `path`, each with how many more of its tokens agree."""
        page, offset = self._end(path)
        depth = len(path)
        while depth < len(keys):
            if offset == len(page.keys) or page.keys[offset] != keys[depth]:
                if (offset, keys[depth]) not in page.children:
                    return
                page = page.children[offset, keys[depth]]
                offset = 0
            count = _common_length(page.keys[offset:], keys[depth : depth + len(page.keys) - offset])
            yield page, count
            offset += count
            depth += count

    def follow(self, path: Path, keys: list[int]) -> None:
        """Lengthen and hold `path` along `keys`, as far as they are cached."""
        for page, count in self.matches(path, keys):
            self._add(path, page, count)

    def has_room(self, path: Path, tokens: int) -> bool:
        """Whether `path` can grow by so many tokens without a page that another path holds."""
        spare = self.pages - self.highest_page + len(self._unheld)
        return tokens <= self._room_in_page(path) + spare * self.page_size

    def grow(self, path: Path, keys: list[int]) -> None:
        """Lengthen and hold `path` with new tokens, which the caller must compute in the coming pass."""
        done = 0
        while done < len(keys):
            page, offset = self._end(path)
            room = self._room_in_page(path)
            if not room:
                child = CachePage(self._take_index(), page, offset)
                page.children[offset, keys[done]] = child
                page = child
                room = self.page_size
            added = keys[done : done + room]
            page.keys += added
            self._add(path, page, len(added))
            done += len(added)

    def ahead(self, path: Path, tokens: int) -> Path:
        """A copy of `path` with at most so many of its page's free slots, which `grow` would take next."""
        longer = copy.copy(path)
        longer.table = path.table.copy()
        longer.add(path.pages[-1], min(tokens, self._room_in_page(path)), self.page_size)
        return longer

    def release(self, path: Path) -> None:
        for page in reversed(path.pages):
            page.holders -= 1
            if not page.holders:
                self._unheld[page] = None

    def _end(self, path: Path) -> tuple[CachePage, int]:
        """The path's last page, and how many of its tokens are on the path."""
        return (path.pages[-1], int(path.table[1, -1])) if path.pages else (self._root, 0)

    def _room_in_page(self, path: Path) -> int:
        page, offset = self._end(path)
        return self.page_size - offset if path.pages and offset == len(page.keys) else 0

    def _add(self, path: Path, page: CachePage, count: int) -> None:
        if not path.pages or page is not path.pages[-1]:
            page.holders += 1
            self._unheld.pop(page, None)
        path.add(page, count, self.page_size)

    def _take_index(self) -> int:
        if self.highest_page < self.pages:
            self.highest_page += 1
            return self.highest_page
        page, _ = self._unheld.popitem(last=False)
        assert page.parent is not None
        del page.parent.children[page.offset, page.keys[0]]
        self._on_evict(range(page.index * self.page_size, (page.index + 1) * self.page_size))
        return page.index


def _common_length(first: list[int], second: list[int]) -> int:
    if first == second:
        return len(first)
    shortest = min(len(first), len(second))
    return next((place for place in range(shortest) if first[place] != second[place]), shortest)
