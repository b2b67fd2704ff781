"""The engine over one vLLM server.

One HTTP request never spans two sets of weights. An update closes the open requests, and each reply goes on from its
tokens in a new one. So a token's version is known as it arrives, whereas vLLM would tell it only at the end.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Self

from agentrl.concurrency import cancel_all
from agentrl.engines.protocol import EngineUnavailable, Generation, Request, Token
from agentrl.engines.vllm import probes
from agentrl.engines.vllm.allowed_tokens import advice_on_refusal
from agentrl.engines.vllm.client import Client, Refused
from agentrl.engines.vllm.experts import ReportedExperts
from agentrl.engines.vllm.hangs import until_hung
from agentrl.engines.vllm.health import OUTAGE_SECONDS, ServerHealth
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.reading import Reading
from agentrl.engines.vllm.served_weights import ServedWeights
from agentrl.engines.vllm.token_api import GENERATE, request_body
from agentrl.engines.vllm.weight_updates import WeightUpdate, advice_on_failure, reaches
from agentrl.engines.waiting import OpenRequests
from agentrl.errors import ConfigError, EngineError

logger = logging.getLogger(__name__)

RETRY_SECONDS = (0.1, 0.5, 2.0, 5.0)
"""The pauses between attempts that bring no token."""
ABORT_SECONDS = 10
MAX_REQUESTS = 768
"""Each holds a file descriptor. The others wait their turn."""
MOST_TOKENS_AN_EVENT = 32
"""An event costs as much to read as dozens of tokens, so a busy server is asked to send several in each."""


class VllmEngine:
    def __init__(self, client: Client, model: ModelFacts, name: str, label: str | None, trains: bool = False) -> None:
        """`name` and `label` are what the server calls the model and its weights."""
        self.version = 0
        self.on_lost: Callable[[EngineError], None] = lambda error: logger.warning("%s", error)
        self._trains = trains
        self._client = client
        self._model = model
        self._weights = ServedWeights(client, name, label)
        self._health = ServerHealth(client, lambda error: self.on_lost(error))
        self._streams: set[asyncio.Task[None]] = set()
        self._open = OpenRequests()
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._control = asyncio.Condition()
        """No request is sent while this is held."""
        self._asleep = False
        self._awaits_weights = False
        self._hang_watch: asyncio.Task[None] | None = None
        self._heard = False
        """Whether any event has come since the hang watch last looked."""
        self._is_interrupting = False

    @classmethod
    async def connect(cls, client: Client, model: ModelFacts, transfer: str | None = None) -> Self:
        """`transfer` is how weights will come, if the run trains."""
        found = await probes.check_server(client, model, transfer)
        return cls(client, found.model, found.name, found.label, trains=bool(transfer))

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
                self._health.check()
                try:
                    await self._attempt(request.after(tokens), experts, take)
                except Refused as error:
                    if advice := advice_on_refusal(request, str(error)):
                        raise ConfigError(f"{error}. {advice}") from error
                    raise
                except EngineUnavailable as error:
                    if self._health.is_lost or failures == len(RETRY_SECONDS):
                        await self._give_up(error)
                        raise
                    await asyncio.sleep(RETRY_SECONDS[failures])
                    failures += 1
        return Generation(tokens=tokens, finish=finish)

    async def update_weights(self, update: WeightUpdate, version: int) -> None:
        """Load weights now, or when the server is back. The first must load now, to show that the transfer works."""
        async with self._control:
            is_first = self._weights.update is None
            self._weights.expect(update, version)
            self.version = version
            self._awaits_weights = not reaches(update, self._weights.engine_id)
            if self._awaits_weights:
                return
            self._control.notify_all()
            try:
                await self._load()
            except EngineError as error:
                if is_first or isinstance(error, Refused):
                    raise ConfigError(f"{error}. {advice_on_failure(update)}") from error
                self._health.lose(error)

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
            await self._health.vital(self._pause())
        return self._weights.engine_id, self._client

    async def sleep(self) -> None:
        """Free the GPU: the weights go to host memory, and the cache is dropped. Replies wait for `wake`."""
        async with self._control:
            self._asleep = True
            await self._interrupt()
            await self._health.vital(self._client.post("/sleep?level=1"))

    async def wake(self) -> None:
        async with self._control:
            if self._asleep:
                await self._health.vital(self._client.post("/wake_up"))
            self._asleep = False
            self._control.notify_all()

    async def membership(self) -> tuple[str, int]:
        """This engine's id, and how many ranks of an NCCL group its server takes."""
        answer = await self._health.vital(self._client.get("/get_world_size"))
        return self._weights.engine_id, answer["world_size"]

    async def aclose(self) -> None:
        await cancel_all([*self._streams, *filter(None, [self._hang_watch])])
        with suppress(EngineError, TimeoutError):
            await asyncio.wait_for(self._weights.unload_adapter(), OUTAGE_SECONDS)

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
            self._health.check()
            if not self._hang_watch or self._hang_watch.done():
                self._hang_watch = asyncio.create_task(self._watch_for_hang())
            if self._health.is_lost or not self._streams:  # no open connection vouches for it being the same process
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
        # The label and the version are read now, since an update changes them before it closes this request.
        label = self._weights.label
        reading = Reading(request, self._model, experts, version=self.version, trains=self._trains)
        build = partial(request_body, request, self._model, self._weights.name)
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
                        raise self._weights.taken_over()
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
        self._health.lose(EngineUnavailable(f"vLLM at {self._client.url} hangs: {sign}"))
        await cancel_all(list(self._streams))

    async def _confirm_weights(self) -> None:
        held = self._weights.label and await self._health.promptly(probes.weights_label(self._client))
        if self._weights.must_load(held):
            await self._load()
        self._health.recover()

    async def _load(self) -> None:
        self._weights.is_loaded = False
        await self._interrupt()
        await self._pause()
        await self._weights.load()
        self._health.recover()

    async def _pause(self) -> None:
        await self._health.promptly(self._client.post("/pause?mode=keep"))

    async def _give_up(self, error: EngineUnavailable) -> None:
        """Count the server as lost. If it still generates, raise instead: this request alone is at fault."""
        async with self._control:
            self._health.check()
            may_be_well = not self._health.is_lost and self._weights.is_loaded
            if may_be_well and await probes.generates(self._client, self._model, self._weights.name):
                raise EngineError(str(error)) from error
            self._health.lose(error)
