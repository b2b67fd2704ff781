"""The weights that a vLLM server should hold, and the calls that load them.

The server keeps a label for its weights. Comparing that with ours shows a restart, or another run's update.
"""

import secrets
from contextlib import suppress

from agentrl.engines.vllm.client import Client, Refused
from agentrl.engines.vllm.weight_updates import Adapter, Broadcast, NcclGroup, WeightUpdate
from agentrl.errors import ConfigError

UNTOUCHED = "default"
"""vLLM's label for the weights that it started with."""
REPLACED = "agentrl-weights"
"""How our label starts when we have replaced those."""
ADAPTED = "agentrl-adapter"
"""How it starts when we have only added an adapter."""


class ServedWeights:
    def __init__(self, client: Client, base_name: str, label: str | None) -> None:
        self.engine_id = secrets.token_hex(4)
        self.name = base_name
        """The model that requests ask for: the base, or its newest adapter."""
        self.label = label
        """What the server should call its weights. None if its control routes are off."""
        self.update: WeightUpdate | None = None
        """The newest one."""
        self.is_loaded = True
        self._client = client
        self._base_name = base_name
        self._group: NcclGroup | None = None

    def expect(self, update: WeightUpdate, version: int) -> None:
        """From now on, these are the weights that the server should hold."""
        self.update = update
        self.is_loaded = False
        self.label = f"{ADAPTED if isinstance(update, Adapter) else REPLACED}-{self.engine_id}-{version}"

    def must_load(self, held: str | None) -> bool:
        """Whether a server with the label `held` needs the newest update. Raises if its weights are another run's."""
        has_restarted = held == UNTOUCHED and self.update is not None
        if has_restarted or not self.is_loaded:
            return True
        if held != self.label:
            if self.update or (held or "").startswith(REPLACED):
                raise self.taken_over()
            self.label = held
        return False

    async def load(self) -> None:
        """Load the newest update into the server, which must be paused, and let it resume."""
        client = self._client
        update = self.update
        label = str(self.label)
        assert update is not None
        # The label goes first, so that a server which is left half loaded does not pass for untouched.
        await client.post("/update_weight_version", {"new_version": label})
        if isinstance(update, Broadcast) and update.group != self._group:
            await update.group.join(client, self.engine_id, leave_first=self._group is not None)
            self._group = update.group
        await update.load(client, label)
        # Loading leaves the caches as they were, and a reset that fails still answers 200.
        if not (await client.post("/reset_prefix_cache?reset_running_requests=true"))["success"]:
            raise Refused(f"vLLM at {client.url} could not clear its prefix cache")
        await client.post("/reset_encoder_cache")
        await client.post("/resume")
        await self._serve_as(label if isinstance(update, Adapter) else self._base_name)
        self.is_loaded = True

    async def unload_adapter(self) -> None:
        await self._serve_as(self._base_name)

    def taken_over(self) -> ConfigError:
        return ConfigError(f"something else changed the weights of vLLM at {self._client.url}; a run needs its own")

    async def _serve_as(self, name: str) -> None:
        previous = self.name
        self.name = name
        if previous not in (name, self._base_name):
            with suppress(Refused):  # a server that has restarted no longer has it
                await self._client.post("/v1/unload_lora_adapter", {"lora_name": previous})
