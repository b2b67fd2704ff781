"""The names of an episode's seats, and the rewards that an agent returns for them."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any, SupportsFloat

from agentrl.errors import ConfigError

MAX_CHARACTERS = 64

Role = str | None
"""None is the seat of the session that the agent was given."""


def checked_role(name: Any) -> str:
    """A role's name as text. Games often number their players."""
    text = str(name) if isinstance(name, str | Integral) else ""
    if not (0 < len(text) <= MAX_CHARACTERS and text.isprintable()) or "/" in text:
        raise ConfigError(
            f"a role's name is a whole number, or 1 to {MAX_CHARACTERS} printable characters with no slash, "
            f"not {name!r:.80}"
        )
    return text


def rewards_by_role(returned: Any, played: Collection[Role], taken: Collection[str]) -> dict[Role, float]:
    """Read what an agent returned. One number goes to each trained seat that has `played`.

    A name that was never `taken` is fine if no seat lacks its reward: a game may end before a player's first move.
    """
    if not isinstance(returned, Mapping):
        returned = dict.fromkeys(played or [None], returned)
    rewards = {None if name is None else checked_role(name): reward for name, reward in returned.items()}
    unknown = [name for name in rewards if name is not None and name not in taken]
    if unknown and any(role not in rewards for role in played):
        raise ConfigError(
            f"an agent returns the episode's reward, None, or a reward for each role that it took with session.role. "
            f"It returned one for {unknown[0]!r}, but its roles are {list(taken)}"
        )
    for reward in rewards.values():
        if reward is not None and not isinstance(reward, SupportsFloat):
            raise ConfigError(
                f"an agent returns the episode's reward or None, or one for each role, not {reward!r:.80}"
            )
    return {role: float(reward) for role, reward in rewards.items() if reward is not None}
