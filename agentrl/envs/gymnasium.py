"""Gymnasium environments, and text environments of the same shape."""

import json
import re
from collections.abc import Callable
from typing import Any

import PIL.Image

from agentrl.envs.protocol import InvalidAction, Observation, Step
from agentrl.errors import import_extra
from agentrl.messages import Message, Task, opening_messages, text_of
from agentrl.tools.results import to_content

TRIAL_MOVES = 300
"""Random moves that are made in a second env, to find what a bad move costs."""


class GymnasiumEnv:
    """The task's prompt, if it has one, comes first and should explain the game. Its `seed` overrides the group's.

    Args:
        env: A registered id, or a function that makes an env. `options` go to either. With `render_mode="ansi"` or
            `"rgb_array"` the model sees what is rendered; otherwise it sees the observation.
        parse: Turns a reply into an action, or raises ValueError with a hint for the model.
        invalid_reward: For a reply that holds no action. By default, that of the worst move found, or -1 if lower.
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        parse: Callable[[str], Any] | None = None,
        invalid_reward: float | None = None,
        **options: Any,
    ) -> None:
        self._source = env
        self._options = options
        self._parse = parse or self._action_in
        self._invalid_reward = invalid_reward
        self._env: Any = None

    def reset(self, task: Task, seed: int) -> list[Message]:
        self._env = self._make()
        self._seed = int(task.get("seed", seed % 2**32))
        observation, _ = self._env.reset(seed=self._seed)
        view = self._view(observation)
        messages = opening_messages(task) if task.get("prompt") or task.get("messages") else []
        if messages and messages[-1]["role"] == "user" and isinstance(messages[-1]["content"], str):
            rules = messages.pop()["content"]  # joined, as some templates reject two user turns in a row
            view = [rules, view] if isinstance(view, PIL.Image.Image) else f"{rules}\n\n{to_content(view)}"
        return [*messages, {"role": "user", "content": to_content(view)}]

    def step(self, message: Message) -> Step:
        try:
            action = self._parse(text_of(message).strip())
        except ValueError as error:
            if self._invalid_reward is None:
                self._invalid_reward = min([-1.0, *self._rewards_of_random_moves()])
            return InvalidAction(f"Invalid action: {error}", self._invalid_reward, False)
        observation, reward, terminated, truncated, _ = self._env.step(action)
        seen = {"role": "user", "content": to_content(self._view(observation))}
        return Step([seen], reward, terminated or truncated)

    def close(self) -> None:
        _close(self._env)

    def _make(self) -> Any:
        if isinstance(self._source, str):
            return import_extra("gymnasium", "gymnasium").make(self._source, **self._options)
        return self._source(**self._options)

    def _rewards_of_random_moves(self) -> list[float]:
        """Sample rewards in a second env, as Gymnasium declares no range. Text spaces have no random moves to try."""
        space = getattr(self._env, "action_space", None)
        if space is None or isinstance(space, import_extra("gymnasium.spaces", "gymnasium").Text):
            return []
        trial = self._make()
        rewards = []
        try:
            trial.reset(seed=self._seed)
            trial.action_space.seed(self._seed)
            for move in range(1, TRIAL_MOVES + 1):
                _, reward, terminated, truncated, _ = trial.step(trial.action_space.sample())
                rewards.append(float(reward))
                if terminated or truncated:
                    trial.reset(seed=self._seed + move)
        finally:
            _close(trial)
        return rewards

    def _view(self, observation: Any) -> Observation:
        mode = getattr(self._env, "render_mode", None)
        if mode == "rgb_array":
            return PIL.Image.fromarray(self._env.render())
        return self._env.render() if mode == "ansi" else observation

    def _action_in(self, reply: str) -> Any:
        space = getattr(self._env, "action_space", None)
        if space is None:
            return reply
        spaces = import_extra("gymnasium.spaces", "gymnasium")
        if isinstance(space, spaces.Text):
            return reply
        if isinstance(space, spaces.Discrete):
            actions = range(space.start, space.start + space.n)
            numbers = re.findall(r"-?\d+(?:\.\d+)?", reply)
            if not numbers or float(numbers[-1]) not in actions:
                raise ValueError(f"end your reply with a number from {actions[0]} to {actions[-1]}.")
            return int(float(numbers[-1]))
        try:
            action = _from_json(space, json.loads(reply), spaces)
            if action in space:
                return action
        except (ValueError, TypeError, LookupError, OverflowError):
            pass
        raise ValueError(f"reply with only a JSON value in {space}.")


def _close(env: Any) -> None:
    if close := getattr(env, "close", None):
        close()


def _from_json(space: Any, value: Any, spaces: Any) -> Any:
    """One action from its JSON value. Composite spaces are taken apart, as their `from_jsonable` expects columns."""
    if isinstance(space, spaces.Dict):
        return {key: _from_json(part, value[key], spaces) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_from_json(part, item, spaces) for part, item in zip(space, value, strict=True))
    return space.from_jsonable([value])[0]
