"""An advantage for each turn of a group's episodes.

Episodes form a tree: they share a node for as long as they have seen and said the same, as a branch and its parent do.
A turn's value is the mean over what came straight after it: an episode's end, or a sampled turn with its own value.
So a turn with many branches below it is known better, but weighs no more than its siblings.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import mean
from typing import NamedTuple

from agentrl.trajectory import Trajectory


@dataclass(frozen=True, kw_only=True)
class Move:
    """What credit needs to know of one turn."""

    observation: Hashable
    reply: Hashable
    reward: float
    shared: bool = False


class Place(NamedTuple):
    episode: str
    turn: int

    @property
    def next(self) -> "Place":
        return Place(self.episode, self.turn + 1)


def moves_of(trajectory: Trajectory, total: float, limit: float) -> list[Move]:
    """A turn keeps its own reward, up to `limit` in size, and the rest of the episode's `total` falls on the last."""
    rewards = [min(max(turn.reward or 0.0, -limit), limit) for turn in trajectory.turns]
    rewards[-1] = total - sum(rewards[:-1])
    ids = [iter(segment.sampled("ids")) for segment in trajectory.segments]
    return [
        Move(
            observation=turn.observation,
            reply=tuple(islice(ids[turn.segment], turn.end - turn.start)),
            reward=reward,
            shared=turn.shared,
        )
        for turn, reward in zip(trajectory.turns, rewards, strict=True)
    ]


def turn_advantages(
    episodes: Mapping[str, Sequence[Move]],
    scores: Mapping[str, float],
    compare: Callable[[Sequence[float]], Sequence[float]],
    discount: float,
) -> dict[str, list[float]]:
    """The sum of two terms for each turn, as in GiGPO (arXiv:2505.10978). A shared turn gets 0: its parent trains it.

    The first term is the turn's value in `scores`, which are the episodes' own advantages. The second is what `compare`
    makes of its discounted return, among the turns of the group that answered an equal observation.
    """
    tree = _Tree(episodes)
    outcomes = tree.values({Place(key, len(moves) - 1): scores[key] for key, moves in episodes.items()}, discount=1.0)
    returns = tree.values({place: move.reward for place, move in tree.moves.items()}, discount)
    sampled = [place for place, move in tree.moves.items() if not move.shared]
    # Branches follow some episodes more than others, which moves the mean that the scores were centred on.
    openings = [outcomes[place] for place in sampled if place.turn == 0]
    shift = mean(openings) - mean(scores.values()) if openings and len(sampled) < len(tree.moves) else 0.0

    peers: defaultdict[Hashable, list[Place]] = defaultdict(list)
    for place in sampled:
        peers[tree.moves[place].observation].append(place)
    advantages = {key: [0.0] * len(moves) for key, moves in episodes.items()}
    for places in peers.values():
        among_peers = compare([returns[place] for place in places]) if len(places) > 1 else [0.0]
        for place, term in zip(places, among_peers, strict=True):
            advantages[place.episode][place.turn] = outcomes[place] - shift + term
    return advantages


class _Tree:
    def __init__(self, episodes: Mapping[str, Sequence[Move]]) -> None:
        self.moves = {Place(key, turn): move for key, moves in episodes.items() for turn, move in enumerate(moves)}
        self._nodes: list[list[Place]] = []
        """The turns that have one history and one reply. A node comes after those above it."""
        numbers: dict[Hashable, int] = {}
        for key, moves in episodes.items():
            number = None
            for turn, move in enumerate(moves):
                number = numbers.setdefault((number, move.observation, move.reply), len(numbers))
                if number == len(self._nodes):
                    self._nodes.append([])
                self._nodes[number].append(Place(key, turn))

    def values(self, rewards: Mapping[Place, float], discount: float) -> dict[Place, float]:
        """For each turn, the mean over its node of a reward and the discounted value of the next turn."""
        values: dict[Place, float] = {}
        for places in reversed(self._nodes):
            # A branch that goes on sharing only repeats its parent, so it counts only where the parent is missing.
            draws = [place for place in places if not self._is_shared(place.next)] or places
            gains = (rewards.get(place, 0.0) + discount * values.get(place.next, 0.0) for place in draws)
            values |= dict.fromkeys(places, mean(gains))  # exact, so that equal values leave no advantage
        return values

    def _is_shared(self, place: Place) -> bool:
        return place in self.moves and self.moves[place].shared
