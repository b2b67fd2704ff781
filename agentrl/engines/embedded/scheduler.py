"""What the next pass computes: each distinct new token once, prompts and replies together."""

from dataclasses import dataclass, field

import numpy as np

from agentrl.engines.embedded.admission import Admission, CachedEpisode
from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.pages import PathPiece
from agentrl.engines.embedded.prefix_cache import PrefixCache
from agentrl.engines.embedded.recurrent_states import StatePool
from agentrl.models.attention_blocks import common_length

STATES_PER_EPISODE = 3
"""One near its prompt's end, the one that a pass reads, and the one that it writes."""
WORTH_A_STATE = 16
"""Where branches share fewer tokens than this, each computes them."""


@dataclass
class Schedule:
    budget: int
    """How many more prompt tokens the pass may take."""
    pieces: list[PathPiece] = field(default_factory=list)
    ready: dict[Decoding, int] = field(default_factory=dict)
    """The last slot of each sequence that the pass completes."""
    reached: set[int] = field(default_factory=set)
    """The slots that a sequence can go on from after the pass, or sample at."""


class Scheduler:
    """With `states`, a sequence can go on only from a token whose state is kept. Without, from any cached token."""

    def __init__(self, cache: PrefixCache, states: StatePool | None, context: int) -> None:
        self.admission = Admission(cache, context)
        self._cache = cache
        self._states = states

    def schedule(self, sequences: list[Decoding], budget: int) -> Schedule:
        for sequence in sequences:
            if sequence.state is None:
                sequence.state = self.admission.arrive(sequence)
        if self._states:
            self.admission.most_episodes = self._states.capacity // STATES_PER_EPISODE
        schedule = Schedule(budget)
        for episode in self.admission.admit():
            if episode.sequence and episode.admitted:  # an older one may have taken its room just now
                self._add(schedule, episode, episode.sequence)
        return schedule

    def wanted_states(self) -> list[int]:
        """The states that live episodes may go on from, those of the oldest first."""
        wanted = []
        for episode in self.admission.live:
            wanted.append(episode.tip)
            if 0 < episode.mark <= len(episode.path):
                wanted.append(int(episode.path.slots[episode.mark - 1]))
        return wanted

    def release(self, sequence: Decoding) -> None:
        episode = sequence.state
        if episode is not None:
            self.admission.leave(episode)
            sequence.state = None
            if self._states and episode.tip in self._states.rows:
                self._states.keep(episode.tip)

    def clear(self) -> None:
        """Episodes keep their places, and running ones start again from their tokens."""
        for episode in self.admission.live:
            self.admission.evict(episode)
        self._cache.clear()
        if self._states:
            self._states.clear()

    def _add(self, schedule: Schedule, episode: CachedEpisode, sequence: Decoding) -> None:
        keys = sequence.keys
        if episode.path.pages and episode.path.pages[0].keys[0] != keys[0]:  # its rotary stage has changed
            self.admission.start(episode, sequence)
        path = episode.path
        self._cache.follow(path, keys)
        if len(path) == len(keys) and int(path.slots[-1]) in schedule.reached:
            schedule.ready[sequence] = episode.tip = int(path.slots[-1])
            return
        start = self._start(episode, sequence)
        if self._states and not schedule.reached.isdisjoint(path.slots[start:].tolist()):
            return  # it goes on from there in the next pass
        if len(keys) - start > 1 and schedule.budget <= 0:
            if self._states and start:
                self._states.keep(int(path.slots[start - 1]))
            return
        if not self._make_room(episode, len(keys) - len(path)):
            return
        end = sequence.image_around(min(len(keys), start + max(schedule.budget, 1)))[1]
        stops = self._stops(episode, sequence, start) if self._states and end - start > 1 else []
        end = min([end, *stops])
        self._cache.grow(path, keys[len(path) : end])
        piece = PathPiece(sequence, path, start, end)
        schedule.pieces.append(piece)
        schedule.budget -= len(piece) - 1
        schedule.reached.update([piece.last] if self._states else path.slots[start:end].tolist())
        episode.tip = piece.last
        if self._states and end in (*stops, episode.mark):
            self._states.keep(piece.last)
        if end == len(keys):
            schedule.ready[sequence] = piece.last

    def _start(self, episode: CachedEpisode, sequence: Decoding) -> int:
        """The depth to go on from. Logits are not cached, so the last token always runs."""
        cached = episode.path.slots[: len(sequence.keys) - 1]
        if not self._states:
            return sequence.image_around(len(cached))[0]
        if len(cached) and int(cached[-1]) in self._states.rows:
            return len(cached)
        return int(np.flatnonzero(np.isin(cached, list(self._states.rows))).max(initial=-1)) + 1

    def _stops(self, episode: CachedEpisode, sequence: Decoding, start: int) -> list[int]:
        """The depths after `start` at which to keep a state: where other prompts part, or the next turn's may."""
        others = [each for each in self.admission.live if each.sequence and len(each.path) < len(each.prompt)]
        forks = [len(episode.path), *(common_length(episode.prompt, each.prompt) for each in others)]
        stops = [
            sequence.image_around(fork)[0] for fork in forks if start + WORTH_A_STATE <= fork < len(episode.prompt)
        ]
        return [stop for stop in (*stops, episode.mark) if stop > start]

    def _make_room(self, episode: CachedEpisode, tokens: int) -> bool:
        """Free pages, if need be those of younger episodes, which are computed again later. So the oldest finishes."""
        if self._cache.has_room(episode.path, tokens):
            return True
        live = self.admission.live
        for younger in reversed(live[live.index(episode) + 1 :]):
            self.admission.evict(younger)
            if self._cache.has_room(episode.path, tokens):
                return True
        if episode is live[0]:
            self.clear()  # its own pages are too sparsely filled
        return False
