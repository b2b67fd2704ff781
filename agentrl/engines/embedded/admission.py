"""Which episodes run, when the cache cannot hold them all.

If every episode took its turn, each would evict another's context just before that one needs it. So the oldest run to
their end, with room set aside for their growth, and the rest wait. The engine sees only requests: it knows an episode
by a prompt that lengthens an earlier one, and takes it to be over when no such prompt comes.
"""

import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count

import numpy as np

from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.prefix_cache import Path, PrefixCache
from agentrl.models.attention_blocks import common_length

MAX_BATCH = 256
"""Requests beyond these wait their turn."""
REWRITTEN = 32
"""A template may render this many of a prompt's last tokens in another way once the turn is history."""
FIRST_REWRITTEN = 8
"""How many are expected before any has been seen. An empty thought is four tokens."""
LEAST_PATIENCE = 0.25
MOST_PATIENCE = 10.0
"""Seconds. A longer tool call gives up its room, since the engine would rather compute its context again than idle."""
REMEMBERED = 256
"""How many ended episodes, and how many tool calls, the estimates rest on."""


@dataclass(kw_only=True, eq=False)
class CachedEpisode:
    number: int
    """Lower is older, and goes first."""
    first_size: int
    size: int
    """The tokens of its latest prompt and reply."""
    prompt: np.ndarray
    sequence: Decoding | None = None
    """None between turns."""
    left_at: float = 0
    admitted: bool = False
    path: Path = field(default_factory=lambda: Path(0))
    """What it holds in the cache. Between turns, and while a turn waits, that is the turn before."""
    tip: int = -1
    """The slot of the last token that was computed for it."""
    mark: int = 0
    """How much of its prompt the next turn is expected to repeat. A template that drops reasoning parts there."""


class Admission:
    def __init__(self, cache: PrefixCache, context: int) -> None:
        """No episode can grow past `context` tokens."""
        self.most_episodes = sys.maxsize
        """How many have room for their recurrent states."""
        self.live: list[CachedEpisode] = []
        """Oldest first: those with a request, and those that are expected back."""
        self._rewritten: deque[int] = deque(maxlen=REMEMBERED)
        self._cache = cache
        self._context = context
        self._numbers = count()
        self._ended: deque[CachedEpisode] = deque(maxlen=REMEMBERED)
        self._absences: deque[float] = deque(maxlen=REMEMBERED)
        self._patience = LEAST_PATIENCE

    def arrive(self, sequence: Decoding) -> CachedEpisode:
        """The episode that a new request continues, or else a new one. It waits until `admit` lets it in."""
        prompt = np.array(sequence.ids)
        episode = self._continued_by(prompt)
        if episode is None:
            episode = CachedEpisode(number=next(self._numbers), first_size=len(prompt), size=len(prompt), prompt=prompt)
            self.live.append(episode)
        else:
            self._rewritten.append(len(episode.prompt) - common_length(episode.prompt, prompt))
            self._note_absence(time.monotonic() - episode.left_at)
            if episode in self._ended:
                self._ended.remove(episode)
                self.live = sorted([*self.live, episode], key=lambda each: each.number)
        episode.prompt = prompt
        episode.size = len(prompt)
        episode.sequence = sequence
        return episode

    def leave(self, episode: CachedEpisode) -> None:
        """Its request is over. It keeps its room for a while, since another turn may follow."""
        assert episode.sequence is not None
        episode.size = len(episode.sequence.keys)
        episode.left_at = episode.sequence.active_at
        episode.sequence = None
        episode.admitted = False

    def evict(self, episode: CachedEpisode) -> None:
        """Let go of its pages. They stay cached until their room is taken."""
        self._cache.release(episode.path)
        episode.path = Path(0)
        episode.admitted = False

    def admit(self) -> list[CachedEpisode]:
        """Let in, oldest first, the waiting requests that fit beside all older episodes. Returns all that may run."""
        self._end_absent_episodes()
        waiting = [episode for episode in self.live if episode.sequence and not episode.admitted]
        places = MAX_BATCH - sum(episode.admitted for episode in self.live)
        if waiting and places > 0:
            last = waiting[:places][-1]
            for episode in self._fitting():
                if episode.sequence and not episode.admitted:
                    self.start(episode, episode.sequence)
                if episode is last:
                    break
        for episode in self.live[self.most_episodes :]:  # older ones may have come back after all
            if episode.admitted:
                self.evict(episode)
        return [episode for episode in self.live if episode.admitted]

    def usual_growth(self) -> float:
        """How many tokens recent episodes added to their first prompt."""
        growths = [episode.size - episode.first_size for episode in chain(self.live, self._ended)]
        return sum(growths) / max(1, len(growths))

    def start(self, episode: CachedEpisode, sequence: Decoding) -> None:
        """Hold as much of its request as is cached, in place of what it held."""
        self.evict(episode)
        episode.path = Path(sequence.longest)
        self._cache.follow(episode.path, sequence.keys)
        rewritten = max(1, max(self._rewritten, default=FIRST_REWRITTEN))  # a last token always runs
        episode.mark = sequence.image_around(len(episode.prompt) - rewritten)[0]
        episode.admitted = True

    def _fitting(self) -> Iterator[CachedEpisode]:
        """The oldest episodes whose pages fit, with those that they are expected to add. The oldest always does."""
        growths = np.sort([episode.size - episode.first_size for episode in self._ended])
        held = np.zeros(self._cache.pages + 1, bool)
        claimed = 0
        for rank, episode in enumerate(self.live[: self.most_episodes]):
            pages, cached = self._cached(episode)
            claimed += len(pages) - int(held[pages].sum())
            held[pages] = True
            claimed += 1 + (self._expected_size(episode, growths) - cached) // self._cache.page_size
            if rank and claimed > self._cache.pages:
                return
            yield episode

    def _cached(self, episode: CachedEpisode) -> tuple[np.ndarray, int]:
        """The pages that hold its context, and how many of its tokens they cover."""
        if episode.admitted or not episode.sequence:
            return episode.path.table[0], len(episode.path)
        matches = list(self._cache.matches(Path(0), episode.sequence.keys))
        return np.array([page.index for page, _ in matches], int), sum(count for _, count in matches)

    def _expected_size(self, episode: CachedEpisode, growths: np.ndarray) -> int:
        """It will grow as the ended episodes did that got this far. If none did, by as much again as it has."""
        size = len(episode.sequence.keys) if episode.sequence else episode.size
        grown = size - episode.first_size
        further = growths[growths.searchsorted(grown) :]
        growth = int(further.sum()) // len(further) if len(further) else 2 * grown
        return max(size, min(episode.first_size + growth, self._context))

    def _continued_by(self, prompt: np.ndarray) -> CachedEpisode | None:
        """Only a longer prompt inherits an episode's place. So none stays ahead of the others for ever."""
        found = []
        for episode in chain(self.live, self._ended):
            before = episode.prompt
            kept = len(before) - min(REWRITTEN, len(before) // 2)
            if episode.sequence or len(prompt) <= len(before) or before[kept - 1] != prompt[kept - 1]:
                continue
            if (common := common_length(before, prompt)) >= kept:
                found.append((common, episode.left_at, episode))
        return max(found, key=lambda each: each[:2])[2] if found else None

    def _note_absence(self, seconds: float) -> None:
        if seconds < MOST_PATIENCE:
            self._absences.append(seconds)
            usual = sorted(self._absences)[len(self._absences) * 9 // 10]
            self._patience = min(max(LEAST_PATIENCE, 3 * usual), MOST_PATIENCE)

    def _end_absent_episodes(self) -> None:
        deadline = time.monotonic() - self._patience
        for episode in [each for each in self.live if each.sequence is None and each.left_at < deadline]:
            self.evict(episode)
            self.live.remove(episode)
            self._ended.append(episode)
