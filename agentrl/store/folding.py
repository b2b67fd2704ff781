"""An episode's segments as a tree, in which each token stands once."""

from collections.abc import Sequence

from agentrl.trajectory import INHERITED, PER_TOKEN, Segment, Stretch, shared_start


def stretches_of(segments: Sequence[Segment]) -> Sequence[Stretch]:
    """The inverse of `segments_of`. Segments that were read may have been changed, so they are compared afresh."""
    if segments and all(vars(each).keys() == {"fold"} for each in segments):
        tree = segments[0].fold.stretches
        if all(each.fold.stretches is tree and each.fold.at == at for at, each in enumerate(segments)):
            return tree[: len(segments)]
    stretches = []
    for at, segment in enumerate(segments):
        start = _inherited_tokens(segment, segments[at - 1]) if at else 0
        own = Segment(**{name: segment.peek(name, start) for name in (*PER_TOKEN, "images")})
        stretches.append(Stretch(at - 1 if start else None, start, own))
    return stretches


def _inherited_tokens(segment: Segment, earlier: Segment) -> int:
    count = shared_start(segment.peek("ids"), earlier.peek("ids"), segment.peek("images"), earlier.peek("images"))
    for name, declared in PER_TOKEN.items():
        expected = earlier.peek(name) if name in INHERITED else [declared["filler"]] * count
        count = min(count, shared_start(segment.peek(name), expected))
    return count
