"""The engine over one vLLM server.

One HTTP request never spans two sets of weights. An update closes the open requests, and each reply goes on from its
tokens in a new one. So a token's version is known as it arrives, whereas vLLM would tell it only at the end.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Self

from agentrl.concurrency import cancel_all
from agentrl.engines.protocol import EngineUnavailable, Generation, Request, Token
from agentrl.engines.vllm import probes
from agentrl.engines.vllm.client import Client, Refused
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.token_api import GENERATE, read_tokens, request_body
from agentrl.engines.vllm.weight_updates import Adapter, Broadcast, NcclGroup, WeightUpdate
from agentrl.errors import ConfigError, EngineError

logger = logging.getLogger(__name__)

RETRY_SECONDS = (0.1, 0.5, 2.0, 5.0)
"""The pauses between attempts that bring no token."""
OUTAGE_SECONDS = 10
"""Between attempts to reach a server that was given up. Requests meanwhile fail at once, and so can move."""
PROBE_SECONDS = 120
MAX_REQUESTS = 768
"""Each holds a file descriptor. The others wait their turn."""
UNTOUCHED = "default"
"""vLLM's label for the weights that it started with."""
REPLACED, ADAPTED = "agentrl-weights", "agentrl-adapter"
"""How our labels start."""


class VllmEngine:
    def __init__(self, client: Client, model: ModelFacts, name: str, label: str | None) -> None:
        self.version = 0
        self.on_lost: Callable[[EngineError], None] = lambda error: logger.warning("%s", error)
        self._client = client
        self._model = model
        self._id = secrets.token_hex(4)
        self._base_name = name
        self._name = name
        """The model that requests ask for: the base, or its newest adapter."""
        self._label = label
        """What the server should call its weights."""
        self._update: WeightUpdate | None = None
        self._loaded = True
        self._group: NcclGroup | None = None
        self._outage: tuple[EngineError, float] | None = None
        """Why the server was given up, and when to try again."""
        self._streams: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._control = asyncio.Condition()
        """No request is sent while this is held."""
        self._asleep = False

    @classmethod
    async def connect(cls, client: Client, model: ModelFacts, transfer: str | None = None) -> Self:
        """`transfer` is how weights will come, if the run trains."""
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                name = await probes.served_name(client, model)
                label = await probes.weights_label(client)
                if transfer and label is None:
                    raise ConfigError(f"vLLM at {client.url} takes no weights: start it with VLLM_SERVER_DEV_MODE=1")
                if (label or "").startswith(REPLACED) and transfer in (None, "lora"):
                    raise ConfigError(f"vLLM at {client.url} holds the weights of a training run: restart it")
                if transfer:
                    await client.post("/resume")  # a run that was killed may have left it paused
                await probes.check_tokenizer(client, model, name)
                await probes.check_logprobs(client, model, name)
        except TimeoutError as error:
            raise ConfigError(f"vLLM at {client.url} generated nothing within {PROBE_SECONDS} s") from error
        except EngineError as error:
            raise ConfigError(str(error)) from error
        return cls(client, model, name, label)

    async def generate(self, request: Request, on_token: Callable[[Token], None] | None = None) -> Generation:
        request.check(self._model.vocabulary, self._model.context, self._model.banned_ids)
        tokens: list[Token] = []
        failures = 0

        def take(token: Token) -> None:
            nonlocal failures
            failures = 0
            tokens.append(token)
            if on_token:
                on_token(token)

        async with self._slots:
            while not (finish := request.finish(tokens, self._model.end_ids)):
                self._check_outage()
                try:
                    await self._attempt(request.after(tokens), take)
                except EngineUnavailable as error:
                    if self._outage or failures == len(RETRY_SECONDS):
                        await self._give_up(error)
                        raise
                    await asyncio.sleep(RETRY_SECONDS[failures])
                    failures += 1
        return Generation(tokens=tokens, finish=finish)

    async def update_weights(self, update: WeightUpdate, version: int) -> None:
        """Load weights now, or when the server is back. The first must load now, to show that the transfer works."""
        async with self._control:
            first = self._update is None
            self._update = update
            self._loaded = False
            self.version = version
            self._label = f"{ADAPTED if isinstance(update, Adapter) else REPLACED}-{self._id}-{version}"
            if isinstance(update, Broadcast) and self._id not in update.group.offsets:
                reason = "vLLM has restarted, and by NCCL it gets weights only with the next step; resume the run"
                self._outage = EngineUnavailable(reason), math.inf
                return
            try:
                await self._load()
            except EngineError as error:
                if first or isinstance(error, Refused):
                    raise ConfigError(f"{error}. {_advice(update)}") from error
                self._lose(error)

    async def sleep(self) -> None:
        """Free the GPU: the weights go to host memory, and the cache is dropped. Replies wait for `wake`."""
        async with self._control:
            self._asleep = True
            await cancel_all(list(self._streams))
            await self._vital(self._client.post("/sleep?level=1"))

    async def wake(self) -> None:
        async with self._control:
            if self._asleep:
                await self._vital(self._client.post("/wake_up"))
            self._asleep = False
            self._control.notify_all()

    async def membership(self) -> tuple[str, int]:
        """This engine's id, and how many ranks of an NCCL group its server takes."""
        return self._id, (await self._vital(self._client.get("/get_world_size")))["world_size"]

    async def aclose(self) -> None:
        await cancel_all(list(self._streams))
        with suppress(EngineError, TimeoutError):
            await asyncio.wait_for(self._serve_as(self._base_name), OUTAGE_SECONDS)

    async def _attempt(self, request: Request, take: Callable[[Token], None]) -> None:
        """Returns when the reply is finished, or an update has closed the request."""
        async with self._control:
            await self._control.wait_for(lambda: not self._asleep)
            self._check_outage()
            if self._outage or not self._streams:  # no open connection vouches for it being the same process
                await self._confirm_weights()
            stream = asyncio.create_task(self._stream(request, take))
            self._streams.add(stream)
            stream.add_done_callback(self._streams.discard)
        try:
            await asyncio.wait([stream])
        finally:
            stream.cancel()
        if not stream.cancelled():
            stream.result()

    async def _stream(self, request: Request, take: Callable[[Token], None]) -> None:
        url = self._client.url
        # An update sets these before it closes this request.
        label = self._label
        version = self.version
        tokens: list[Token] = []
        build = partial(request_body, request, self._model, self._name)
        body = await asyncio.to_thread(build) if request.images else build()
        async with aclosing(self._client.events(GENERATE, body)) as events:
            async for event in events:
                if request.images and not tokens and event.get("prompt_token_ids") != list(request.prompt):
                    raise ConfigError(
                        f"vLLM at {url} expands an image to other tokens than the model's processor does here. Give it "
                        "the recipe's processor_kwargs as --mm-processor-kwargs, or use the embedded engine"
                    )
                for choice in event["choices"]:
                    if label and any(span["version"] != label for span in choice.get("weight_versions") or ()):
                        raise self._taken_over()
                    for token in read_tokens(choice, request.top_logprobs, version):
                        tokens.append(token)
                        take(token)
                        if request.finish(tokens, self._model.end_ids):
                            return
        raise EngineUnavailable(f"vLLM at {url} ended a reply without finishing it")

    async def _confirm_weights(self) -> None:
        held = self._label and await probes.weights_label(self._client)
        if not self._loaded or (held == UNTOUCHED and self._update):
            await self._load()
        elif held != self._label:
            if self._update or (held or "").startswith(REPLACED):
                raise self._taken_over()
            self._label = held
        self._outage = None

    async def _load(self) -> None:
        client = self._client
        update = self._update
        label = str(self._label)
        assert update is not None
        self._loaded = False
        await cancel_all(list(self._streams))
        await client.post("/pause?mode=keep")
        # The label goes first, so that a server which is left half loaded does not pass for untouched.
        await client.post("/update_weight_version", {"new_version": label})
        if isinstance(update, Broadcast) and update.group != self._group:
            await update.group.join(client, self._id, leave_first=self._group is not None)
            self._group = update.group
        await update.load(client, label)
        # Loading leaves the caches as they were, and a reset that fails still answers 200.
        if not (await client.post("/reset_prefix_cache?reset_running_requests=true"))["success"]:
            raise Refused(f"vLLM at {client.url} could not clear its prefix cache")
        await client.post("/reset_encoder_cache")
        await client.post("/resume")
        await self._serve_as(label if isinstance(update, Adapter) else self._base_name)
        self._loaded = True
        self._outage = None

    async def _serve_as(self, name: str) -> None:
        previous = self._name
        self._name = name
        if previous not in (name, self._base_name):
            with suppress(Refused):  # a server that has restarted no longer has it
                await self._client.post("/v1/unload_lora_adapter", {"lora_name": previous})

    async def _vital(self, call: Awaitable[Any]) -> Any:
        """Await a call whose failure means the server is lost. If agentrl started it, it is restarted."""
        try:
            return await call
        except EngineUnavailable as error:
            self._lose(error)
            raise

    def _check_outage(self) -> None:
        if self._outage and time.monotonic() < self._outage[1]:
            raise EngineUnavailable(str(self._outage[0]))

    async def _give_up(self, error: EngineUnavailable) -> None:
        """Count the server as lost. If it still generates, raise instead: this request alone is at fault."""
        async with self._control:
            self._check_outage()
            if not self._outage and self._loaded and await self._generates():
                raise EngineError(str(error)) from error
            self._lose(error)

    async def _generates(self) -> bool:
        with suppress(EngineError, TimeoutError):
            await asyncio.wait_for(probes.first_token(self._client, self._model, self._name), PROBE_SECONDS)
            return True
        return False

    def _lose(self, error: EngineError) -> None:
        is_news = not self._outage or self._outage[1] == math.inf
        self._outage = error, time.monotonic() + OUTAGE_SECONDS
        if is_news:
            self.on_lost(error)

    def _taken_over(self) -> ConfigError:
        return ConfigError(f"something else changed the weights of vLLM at {self._client.url}; a run needs its own")


def _advice(update: WeightUpdate) -> str:
    if isinstance(update, Broadcast):
        return "Try --weight-transfer disk"
    advice = f"The server must see {update.folder} at that path"
    if isinstance(update, Adapter):
        advice += ", and needs --enable-lora, a --max-lora-rank that fits and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        advice += ". --weight-transfer disk needs none of those three"
    return advice
