"""What an environment is."""

from collections.abc import Awaitable
from typing import Any, NamedTuple, Protocol

from agentrl.messages import Message, Task

Observation = Any
"""A list of messages, or one. Text, an image, a list of both, or any JSON value stands for one user message."""


class Step(NamedTuple):
    """What `Env.step` gives. A plain tuple of the three does as well."""

    messages: Observation = None
    reward: float | None = None
    """For this turn alone. The episode's reward is the sum."""
    done: bool = False


class InvalidAction(Step):
    """A step in which the reply held no move, so that the env stood still."""


class Env(Protocol):
    """One episode's world. Any class with `reset` and `step` will do, and each method can be sync or async.

    Optional: a `seed` parameter on `reset`, which gets a number shared by the group; a `tools` attribute, read before
    each reply; `out_of_turns()`, which may give a last reward if the env is not done after `max_turns`; and `close()`,
    which runs however the episode ends.
    """

    def reset(self, task: Task) -> Observation | Awaitable[Observation]:
        """The first messages. None stands for the task's own prompt."""
        ...

    def step(self, message: Message) -> Step | Awaitable[Step]:
        """React to a reply that calls no tool."""
        ...
