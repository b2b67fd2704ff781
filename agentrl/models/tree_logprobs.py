"""The logprobs of sampled tokens under a policy, computed on a prefix tree of any size.

The tree is cut into pieces. On the way down, each stem is run without gradients, and leaves its keys, values and
states. On the way up, each piece is run with gradients, and hands the gradient of what it read to the stems above it.
So memory holds one piece and one path, and each token has one backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from agentrl.models.hardware import upload
from agentrl.models.logprobs import projected_logprobs, target_logprobs
from agentrl.models.pieces import TreePiece, down_and_up
from agentrl.models.policy import Policy
from agentrl.models.targets import SegmentTree, Targets, segment_trees
from agentrl.models.walk import PackedRow, Walk
from agentrl.trajectory import Segment

LOGITS_AT_ONCE = 2**27
"""On a CPU. A GPU takes eight times as many."""
FILLER = Segment(ids=[1, 1, 1], mask=[0, 0, 1]).fill()


class Work(IntEnum):
    """The kinds of pass. Ranks take the highest that any of them needs, so they go down together and up together.

    That keeps them at like depths, and so at like costs. Each pass takes as long as the slowest rank's.
    """

    NONE = 0
    LEAF = 1
    """Forward and backward through a piece that has no stem."""
    DOWN = 2
    """Forward only."""
    UP = 3
    """Forward and backward through a piece with a stem."""

    def serves(self, needed: "Work") -> bool:
        """Whether a rank can do what it needs while the others do this."""
        return (self is Work.DOWN) == (needed is Work.DOWN)


Pace = Callable[[Work], Work]
"""From the pass that this process needs next, to the highest that any rank needs."""


@dataclass(frozen=True, kw_only=True)
class TreeLogprobs:
    """The results for some whole segments. `places` index the sampled tokens of all the segments, laid end to end."""

    places: Tensor
    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None
    computed_tokens: int
    """A share of the tree's tokens. The shares add up to all of them."""


def end_to_end(trees: Sequence[TreeLogprobs], name: str) -> Tensor:
    """One field of every tree, on the CPU and in the order of the segments."""
    if not trees:
        return torch.empty(0)
    order = torch.cat([tree.places for tree in trees]).argsort()
    return torch.cat([getattr(tree, name) for tree in trees])[order].cpu()


def default_budget(device: str, dtype: torch.dtype) -> int:
    """The tokens of a pass on that kind of device. On a CPU, more would add much memory and no speed."""
    if device != "cpu":
        return 8192
    return 384 if dtype == torch.float32 else 1024


def logprobs_by_tree(
    policy: Policy,
    segments: Sequence[Segment],
    token_budget: int | None,
    value_head: torch.nn.Module | None = None,
    *,
    critic: Policy | None = None,
    pace: Pace = Work,
) -> Iterator[TreeLogprobs]:
    """Yields segments as their logprobs become known. The value head sits on `critic`, if there is one.

    To train, call `backward` on a loss of each result before asking for the next. That gradient then goes on into the
    model, and is complete when the iteration ends.
    """
    budget = token_budget or default_budget(policy.device.type, policy.model.dtype)
    learning = torch.is_grad_enabled()
    results = _Results(policy, critic, value_head, sum(len(segment.sampled_positions()) for segment in segments))
    trees = segment_trees(policy, segments, budget)
    if learning and len(trees) > 1:  # a loss needs its segment's tokens of earlier stages, whose own turn comes later
        for tree in trees[:-1]:
            list(results.walk(tree, pace, learning=False))
        trees.reverse()
    computed = sum(tree.size for tree in trees)
    for tree in trees:
        for places in results.walk(tree, pace, learning=learning):
            found = results.of(places, computed, learning=learning)
            computed = 0
            yield found
            results.add_gradient(found)
    while work := pace(Work.NONE):
        results.idle(work)


class _Results:
    """Holds each sampled token's logprob, entropy and value, and the gradient that the losses have given them."""

    def __init__(self, policy: Policy, critic: Policy | None, value_head: torch.nn.Module | None, count: int) -> None:
        self._trunks = [policy, critic] if critic else [policy]
        self._value_head = value_head
        names = ["logprobs", "entropy", *(["values"] if value_head else [])]
        self._columns = {name: torch.zeros(count, device=policy.device) for name in names}
        self._gradients = {name: torch.zeros(count, device=policy.device) for name in names if name != "entropy"}

    def of(self, places: Tensor, computed_tokens: int, *, learning: bool) -> TreeLogprobs:
        found = {name: column[places] for name, column in self._columns.items()}
        for name in self._gradients:
            found[name].requires_grad_(learning)
        return TreeLogprobs(places=places, computed_tokens=computed_tokens, values=found.pop("values", None), **found)

    def add_gradient(self, found: TreeLogprobs) -> None:
        for name, tensor in (("logprobs", found.logprobs), ("values", found.values)):
            if tensor is not None and tensor.grad is not None:
                self._gradients[name][found.places] = tensor.grad

    def walk(self, tree: SegmentTree, pace: Pace, *, learning: bool) -> Iterator[Tensor]:
        """Go through the tree. Yields the places of the segments that end in a piece, before its backward pass."""
        walks = [Walk(trunk, tree.deepest) for trunk in self._trunks]
        for piece, going_down in down_and_up(tree.pieces):
            if not going_down:
                states = [walk.ascend() if piece.stem else {} for walk in walks]
                if learning:
                    self._wait_for(Work.UP if piece.stem else Work.LEAF, pace)
                    targets, outputs = self._forward(walks, tree, PackedRow(piece, with_twigs=True))
                    yield from self._ending(tree, piece)
                    roots = [(outputs[name], column[targets.places]) for name, column in self._gradients.items()]
                    _backward(roots + [pair for w, s in zip(walks, states, strict=True) for pair in w.owed(s)])
                    del outputs, roots
            elif piece.stem or not learning:
                self._wait_for(Work.DOWN, pace)
                self._go_down(walks, tree, PackedRow(piece, with_twigs=not learning))
                if not learning:
                    yield from self._ending(tree, piece)

    def idle(self, work: Work) -> None:
        """A pass that changes nothing, and only answers the other ranks' collectives."""
        policy = self._trunks[0]
        [filler] = segment_trees(policy, [FILLER], len(FILLER.ids))
        scratch = _Results(policy, self._trunks[1] if self._trunks[1:] else None, self._value_head, 1)
        walks = [Walk(trunk, filler.deepest) for trunk in self._trunks]
        with torch.set_grad_enabled(work is not Work.DOWN):
            _, outputs = scratch._forward(walks, filler, PackedRow(filler.pieces[0], with_twigs=True))
            _backward([(outputs[name], torch.zeros_like(outputs[name])) for name in self._gradients])

    def _wait_for(self, needed: Work, pace: Pace) -> None:
        while not (work := pace(needed)).serves(needed):
            self.idle(work)

    @torch.no_grad()
    def _go_down(self, walks: list[Walk], tree: SegmentTree, row: PackedRow) -> None:
        self._forward(walks, tree, row)
        for walk in walks if row.stem else ():
            walk.descend()

    def _ending(self, tree: SegmentTree, piece: TreePiece) -> Iterator[Tensor]:
        places = tree.places_ending_in(piece)
        if len(places):
            yield upload(places, self._trunks[0].device)

    def _forward(self, walks: list[Walk], tree: SegmentTree, row: PackedRow) -> tuple[Targets, dict[str, Tensor]]:
        """One pass of each trunk over a packed row."""
        policy = self._trunks[0]
        spans = tree.spans(row)
        targets = tree.targets(row)
        plan = walks[0].plan(row, targets.rows)
        wanted = targets.temperatures, policy.banned_ids, targets.readers, targets.ids, targets.allowed
        logits_at_once = LOGITS_AT_ONCE * (1 if policy.device.type == "cpu" else 8)
        rows_at_once = max(1, logits_at_once // policy.model.config.get_text_config().vocab_size)
        if len(targets.rows) > rows_at_once and policy.logit_scale:
            hidden = policy.hidden(spans, targets.rows, plan)
            logprobs, entropy = projected_logprobs(policy.project, rows_at_once, hidden, *wanted)
        elif self._value_head:
            logits, hidden = policy.logits_and_hidden(spans, targets.rows, plan)
            logprobs, entropy = target_logprobs(logits, *wanted)
        else:
            logprobs, entropy = target_logprobs(policy.logits(spans, targets.rows, plan=plan), *wanted)
        outputs = {"logprobs": logprobs, "entropy": entropy}
        for walk in walks[1:]:
            own_routes = [replace(span, experts=()) for span in spans]
            hidden = walk.policy.hidden(own_routes, targets.rows, walk.plan(row, targets.rows))
        if self._value_head:
            outputs["values"] = self._value_head(hidden.float())[upload(targets.readers, policy.device), 0]
        for name, output in outputs.items():
            self._columns[name][targets.places] = output.detach()
        return targets, outputs


def _backward(roots: list[tuple[Tensor, Tensor]]) -> None:
    """From pairs of a tensor and its gradient. With a single root, all ranks reach their layers in the same order."""
    terms = [(tensor * gradient).sum() for tensor, gradient in roots if tensor.requires_grad]
    if terms:
        sum(terms[1:], terms[0]).backward()
