"""How a setting is declared. One declaration gives its check, its flag, its help and the rule for resuming.

Each part of agentrl keeps its settings in a small config beside it. `settings.py` joins them for recipes and flags.
Config modules import nothing heavy, so that `agentrl --help` is instant.
"""

import math
import operator
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, get_args

from agentrl.errors import ConfigError

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}


def setting(
    default: Any, about: str, *, choices: tuple[str, ...] = (), free: bool = False, needs: str = "", **bounds: float
) -> Any:
    """Declare a field of a config. A `free` setting may differ on resuming. One may have no effect without `needs`."""
    rules = {"choices": choices, "free": free, "needs": needs, "bounds": bounds}
    return field(default=default, metadata={"about": about, **rules})


def value_type(spec: Field[Any]) -> Any:
    """The type of a setting's value: `int` for `int | None`."""
    return (get_args(spec.type) or (spec.type,))[0]


@dataclass(frozen=True, kw_only=True)
class Config:
    """Some settings, which are checked when it is made."""

    def __post_init__(self) -> None:
        for spec in self.declared():
            value = vars(self)[spec.name]
            if value is not None or spec.default is not None:
                vars(self)[spec.name] = _checked(spec, value)

    @classmethod
    def declared(cls) -> list[Field[Any]]:
        """The fields that are settings."""
        return [spec for spec in fields(cls) if spec.metadata]

    def changed(self, kind: "type[Config]") -> list[str]:
        """The names of `kind`'s settings that differ from their defaults here."""
        return [spec.name for spec in kind.declared() if vars(self)[spec.name] != spec.default]


def _checked(spec: Field[Any], value: Any) -> Any:
    kind = value_type(spec)
    accepted = {int: Integral, float: Real}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise ConfigError(f"{spec.name} must be of type {kind.__name__}, not {value!r}")
    if kind is float and not math.isfinite(kind(value)):
        raise ConfigError(f"{spec.name} must be finite, not {value}")
    for bound, limit in spec.metadata["bounds"].items():
        if not _BOUNDS[bound](value, limit):
            raise ConfigError(f"{spec.name} must be {bound.replace('_', ' ')} {limit}, not {value}")
    if (choices := spec.metadata["choices"]) and value not in choices:
        raise ConfigError(f"{spec.name} must be one of {', '.join(choices)}, not {value!r}")
    return kind(value)  # numpy's numbers, from a sweep, become plain ones


@dataclass(frozen=True, kw_only=True)
class SeedConfig(Config):
    """The one setting that nearly every part reads."""

    seed: int = setting(0, "fixes the task order and the sampling", at_least=0)
