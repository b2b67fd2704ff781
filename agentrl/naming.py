"""Names for the things that metrics are labelled by."""

import itertools
from collections.abc import Container


def unused_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, or else the first free one of `wanted_2`, `wanted_3` and so on."""
    numbered = (f"{wanted}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)
