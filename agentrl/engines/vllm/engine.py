"""The engine over one vLLM server.

One HTTP request never spans two sets of weights. An update closes the open requests, and each reply goes on from its
tokens in a new one. So a token's version is known as it arrives, whereas vLLM would tell it only at the end.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from agentrl.concurrency import cancel_all
from agentrl.engines.protocol import EngineUnavailable, Generation, Request, Token
from agentrl.engines.vllm import probes
from agentrl.engines.vllm.allowed_tokens import advice_on_refusal
from agentrl.engines.vllm.client import Client, Refused
from agentrl.engines.vllm.experts import NO_EXPERTS, ReportedExperts
from agentrl.engines.vllm.hangs import HANG_SECONDS, until_hung
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.reading import Reading
from agentrl.engines.vllm.token_api import GENERATE, request_body
from agentrl.engines.vllm.weight_updates import Adapter, Broadcast, HandedOver, NcclGroup, WeightUpdate, reaches
from agentrl.engines.waiting import OpenRequests
from agentrl.errors import ConfigError, EngineError

logger = logging.getLogger(__name__)

RETRY_SECONDS = (0.1, 0.5, 2.0, 5.0)
"""The pauses between attempts that bring no token."""
OUTAGE_SECONDS = 10
"""Between attempts to reach a server that was given up. Requests meanwhile fail at once, and so can move."""
PROBE_SECONDS = 120
ABORT_SECONDS = 10
MAX_REQUESTS = 768
"""Each holds a file descriptor. The others wait their turn."""
MOST_TOKENS_AN_EVENT = 32
"""An event costs as much to read as dozens of tokens, so a busy server is asked to send several in each."""
UNTOUCHED = "default"
"""vLLM's label for the weights that it started with."""
REPLACED, ADAPTED = "agentrl-weights", "agentrl-adapter"
"""How our labels start."""


class VllmEngine:
    def __init__(self, client: Client, model: ModelFacts, name: str, label: str | None, trains: bool = False) -> None:
        self.version = 0
        self._trains = trains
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
        self._open = OpenRequests()
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._control = asyncio.Condition()
        """No request is sent while this is held."""
        self._asleep = False
        self._awaits_weights = False
        self._hang_watch: asyncio.Task[None] | None = None
        self._heard = False
        self._is_interrupting = False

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
                if model.reports_experts and not await probes.reports_experts(client, model, name):
                    logger.warning(NO_EXPERTS, client.url)
                    model = replace(model, reports_experts=False)
        except TimeoutError as error:
            raise ConfigError(f"vLLM at {client.url} generated nothing within {PROBE_SECONDS} s") from error
        except EngineError as error:
            raise ConfigError(str(error)) from error
        return cls(client, model, name, label, trains=bool(transfer))

    async def generate(self, request: Request, on_token: Callable[[Token], None] | None = None) -> Generation:
        request.check(self._model.vocabulary, self._model.context, self._model.banned_ids)
        tokens: list[Token] = []
        experts = ReportedExperts(request.routes_from)
        failures = 0

        def take(token: Token) -> None:
            nonlocal failures
            failures = 0
            served()
            tokens.append(token)
            if on_token:
                on_token(token)

        async with self._turn() as served:
            while not (finish := request.finish(tokens, self._model.end_ids)):
                self._check_outage()
                try:
                    await self._attempt(request.after(tokens), experts, take)
                except Refused as error:
                    if advice := advice_on_refusal(request, str(error)):
                        raise ConfigError(f"{error}. {advice}") from error
                    raise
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
            self._awaits_weights = not reaches(update, self._id)
            if self._awaits_weights:
                return
            self._control.notify_all()
            try:
                await self._load()
            except EngineError as error:
                if first or isinstance(error, Refused):
                    raise ConfigError(f"{error}. {_advice(update)}") from error
                self._lose(error)

    async def awaits_weights(self) -> bool:
        return self._awaits_weights

    async def catch_up(self, update: WeightUpdate, version: int) -> None:
        """Load these weights, if the last update missed this engine."""
        if self._awaits_weights:
            await self.update_weights(update, version)

    async def hand_over(self) -> tuple[str, Client]:
        """Pause, so that the trainer can send weights itself. Returns this engine's id and its server's address."""
        async with self._control:
            self._awaits_weights = True
            await self._interrupt()
            await self._vital(self._pause())
        return self._id, self._client

    async def sleep(self) -> None:
        """Free the GPU: the weights go to host memory, and the cache is dropped. Replies wait for `wake`."""
        async with self._control:
            self._asleep = True
            await self._interrupt()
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
        await cancel_all([*self._streams, *filter(None, [self._hang_watch])])
        with suppress(EngineError, TimeoutError):
            await asyncio.wait_for(self._serve_as(self._base_name), OUTAGE_SECONDS)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[Callable[[], None]]:
        """Holds one of the slots. Call what this gives for each token."""
        with self._open.add() as served:
            async with self._slots:
                yield served

    async def _attempt(self, request: Request, experts: ReportedExperts, take: Callable[[Token], None]) -> None:
        """Returns when the reply is finished, or has to go on in another request, as after an update."""
        async with self._control:
            await self._control.wait_for(lambda: not (self._asleep or self._awaits_weights))
            self._check_outage()
            if not self._hang_watch or self._hang_watch.done():
                self._hang_watch = asyncio.create_task(self._watch_for_hang())
            if self._outage or not self._streams:  # no open connection vouches for it being the same process
                await self._confirm_weights()
            stream = asyncio.create_task(self._stream(request, experts, take))
            self._streams.add(stream)
            stream.add_done_callback(self._streams.discard)
        try:
            await asyncio.wait([stream])
        finally:
            stream.cancel()
        if not stream.cancelled():
            stream.result()

    async def _stream(self, request: Request, experts: ReportedExperts, take: Callable[[Token], None]) -> None:
        url = self._client.url
        # An update sets these before it closes this request.
        label = self._label
        reading = Reading(request, self._model, experts, version=self.version, trains=self._trains)
        build = partial(request_body, request, self._model, self._name)
        body = await asyncio.to_thread(build) if request.images else build()
        if (interval := min(self._open.count() // 2, MOST_TOKENS_AN_EVENT)) > 1:
            body["sampling_params"]["stream_interval"] = interval
        body["sampling_params"] |= reading.sampling_params()
        async with aclosing(self._client.events(GENERATE, body)) as events:
            async for event in events:
                self._heard = True
                if request.images and not reading.tokens and event.get("prompt_token_ids") != list(request.prompt):
                    raise ConfigError(
                        f"vLLM at {url} expands an image to other tokens than the model's processor does here. Give it "
                        "the recipe's processor_kwargs as --mm-processor-kwargs, or use the embedded engine"
                    )
                for choice in event["choices"]:
                    if label and any(span["version"] != label for span in choice.get("weight_versions") or ()):
                        raise self._taken_over()
                    for token in reading.read(choice):
                        take(token)
                    if reading.is_over or (self._is_interrupting and choice.get("finish_reason") == "abort"):
                        return
        raise EngineUnavailable(f"vLLM at {url} ended a reply without finishing it")

    async def _interrupt(self) -> None:
        """Close the open requests. vLLM tells a request's experts only if it ends that request itself."""
        if self._model.reports_experts and self._streams:
            self._is_interrupting = True
            try:
                with suppress(EngineError, TimeoutError):  # The next request then reports them, under the new weights.
                    async with asyncio.timeout(ABORT_SECONDS):
                        while streams := [stream for stream in self._streams if not stream.done()]:
                            await self._client.post("/abort_requests", {})
                            await asyncio.wait(streams, timeout=RETRY_SECONDS[1])  # one may have been on its way
            finally:
                self._is_interrupting = False
        await cancel_all(list(self._streams))

    async def _watch_for_hang(self) -> None:
        """Give the server up if it hangs. Its requests are closed, and so go to another replica."""

        def is_quiet() -> bool:
            heard = self._heard
            self._heard = False
            if heard:
                self._open.report_unserved()
            return bool(self._streams) and not heard

        sign = await until_hung(self._client, is_quiet)
        self._lose(EngineUnavailable(f"vLLM at {self._client.url} hangs: {sign}"))
        await cancel_all(list(self._streams))

    async def _confirm_weights(self) -> None:
        held = self._label and await self._promptly(probes.weights_label(self._client))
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
        await self._interrupt()
        await self._pause()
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

    async def _pause(self) -> None:
        await self._promptly(self._client.post("/pause?mode=keep"))

    async def _promptly(self, call: Awaitable[Any]) -> Any:
        """Await a call that takes at most one forward pass. If it takes longer, the server hangs."""
        seconds = HANG_SECONDS + self._client.pass_seconds
        try:
            return await asyncio.wait_for(call, seconds)
        except TimeoutError as error:
            hang = EngineUnavailable(f"vLLM at {self._client.url} hangs: it has answered nothing for {seconds:.0f} s")
            self._lose(hang)
            raise hang from error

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
        is_news = not self._outage
        self._outage = error, time.monotonic() + OUTAGE_SECONDS
        if is_news:
            self.on_lost(error)

    def _taken_over(self) -> ConfigError:
        return ConfigError(f"something else changed the weights of vLLM at {self._client.url}; a run needs its own")


def _advice(update: WeightUpdate) -> str:
    if isinstance(update, Broadcast | HandedOver):
        return "Try --weight-transfer disk"
    advice = f"The server must see {update.folder} at that path"
    if isinstance(update, Adapter):
        advice += ", and needs --enable-lora, a --max-lora-rank that fits and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        advice += ". --weight-transfer disk needs none of those three"
    return advice
