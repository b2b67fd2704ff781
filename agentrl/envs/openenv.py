"""Environments behind an OpenEnv server."""

import asyncio
import functools
import json
from collections.abc import Callable
from typing import Any

from agentrl.calling import call
from agentrl.envs.protocol import Step
from agentrl.errors import import_extra
from agentrl.messages import Message, Task, text_of
from agentrl.tools.results import to_content


class OpenEnv:
    """Each episode is one session on the server, and waits for one if all are taken.

    The task's `prompt`, if it has one, comes first. Its `reset` dict goes to the server's reset, beside the seed.

    Args:
        parse: Turns a reply into an action, or raises ValueError with a hint for the model. By default the reply is
            the value of the action's only required field, or else the whole action as JSON.
        invalid_reward: For a reply that holds no action. It must not pay better than playing does.
    """

    def __init__(
        self, url: str, *, parse: Callable[[str], dict[str, Any]] | None = None, invalid_reward: float = -1.0
    ) -> None:
        self._url, self._parse, self._invalid_reward = url.rstrip("/"), parse, invalid_reward
        self._client: Any = None

    async def reset(self, task: Task, seed: int) -> list[Message]:
        library = await call(import_extra, "openenv.core.generic_client", "openenv")  # seconds: not on the loop
        self._parse = self._parse or functools.partial(_action_in, await call(_action_schema, self._url))
        while True:
            self._client = library.GenericEnvClient(self._url)
            try:
                result = await self._client.reset(**{"seed": seed % 2**32} | (task.get("reset") or {}))
                said = "\n\n".join(filter(None, [task.get("prompt"), _describe(result.observation)]))
                return [*task.get("messages", ()), {"role": "user", "content": said}]
            except RuntimeError as error:
                if "CAPACITY_REACHED" not in str(error):  # the client gives the code only as text
                    raise
            await self.close()
            await asyncio.sleep(0.1)

    async def step(self, message: Message) -> Step:
        assert self._parse
        try:
            result = await self._client.step(self._parse(text_of(message).strip()))
        except (ValueError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "VALIDATION_ERROR" not in str(error):
                raise
            return Step(f"Invalid action: {error}", self._invalid_reward, False)
        return Step(_describe(result.observation), result.reward, result.done)

    async def close(self) -> None:
        if self._client:
            await self._client.close()


@functools.cache
def _action_schema(url: str) -> dict[str, Any]:
    return import_extra("httpx", "openenv").get(f"{url}/schema", timeout=30).raise_for_status().json()["action"]


def _action_in(schema: dict[str, Any], reply: str) -> dict[str, Any]:
    fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    required = schema.get("required") or list(fields)
    if len(required) == 1 and fields[required[0]].get("type") == "string":
        return {required[0]: reply}
    try:
        value = json.loads(reply)
    except ValueError:
        value = reply
    if isinstance(value, dict):
        return value
    if len(required) == 1:
        return {required[0]: value}
    raise ValueError(f"reply with only a JSON object that has the keys {required}.")


def _describe(observation: dict[str, Any]) -> str:
    """Metadata is for logs, and can give the answer away."""
    shown = {key: value for key, value in observation.items() if key != "metadata"}
    return str(to_content(next(iter(shown.values())) if len(shown) == 1 else shown))
