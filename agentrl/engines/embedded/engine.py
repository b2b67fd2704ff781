"""The embedded engine: continuous batching over a transformers model in this process."""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from agentrl.engines.embedded.decoding import Decoder, Decoding
from agentrl.engines.embedded.row_decoder import RowDecoder
from agentrl.engines.embedded.sampler import sample
from agentrl.engines.embedded.tree_decoder import TreeDecoder
from agentrl.engines.embedded.weight_loader import WeightLoader
from agentrl.engines.protocol import Generation, Request, RequestTooLong, Token
from agentrl.engines.waiting import OpenRequests
from agentrl.errors import EngineError
from agentrl.models.hardware import ComputeThread, pick_device, pick_dtype
from agentrl.models.layerwise_loading import load_frozen
from agentrl.models.policy import Policy
from agentrl.models.pretrained import context_length, end_ids
from agentrl.models.weights import Weights
from agentrl.trajectory import Routes

POLL_SECONDS = 0.005
"""How soon to look again when every request waits for room in the cache."""


@dataclass(kw_only=True)
class _Caller:
    result: asyncio.Future[Generation]
    on_token: Callable[[Token], None] | None
    served: Callable[[], None]
    tokens: list[Token] = field(default_factory=list)


class EmbeddedEngine:
    """Requests join and leave between steps. Callers live on the event loop; the decoder, on the compute thread."""

    @torch.no_grad()
    def __init__(
        self,
        policy: Policy,
        *,
        cache_gb: float | None = None,
        compute: ComputeThread | None = None,
        expected_tokens: int = 0,
    ) -> None:
        """The engine takes `policy` over. The cache may grow to 2 GB on a CPU, and to a quarter of a GPU's memory.

        `expected_tokens` is how many it is sure to be asked for, which may be worth compiling for at once.
        """
        self.policy = policy
        self.version = 0
        self._compute = compute or ComputeThread()
        self._end_ids = end_ids(policy.model.generation_config)
        parameters = policy.model.num_parameters()  # before packing hides some
        self._loader = WeightLoader(policy)
        self._callers: dict[Decoding, _Caller] = {}
        self._open = OpenRequests()
        self._pump: asyncio.Task[None] | None = None
        self._running: list[Decoding] = []
        on_gpu = policy.device.type == "cuda"
        default_bytes = torch.cuda.get_device_properties(policy.device).total_memory // 4 if on_gpu else 2 * 10**9
        cache_bytes = default_bytes if cache_gb is None else int(cache_gb * 1e9)
        self.decoder: Decoder
        if policy.shares_prefixes:
            self.decoder = TreeDecoder(policy, cache_bytes, parameters)
            self.decoder.expect(expected_tokens)
        else:
            self.decoder = RowDecoder(policy, cache_bytes)

    @classmethod
    def load(cls, model: str, *, device: str = "auto", dtype: str = "auto", cache_gb: float | None = None) -> Self:
        def load() -> Any:
            where = pick_device(device)
            policy = load_frozen(model, where, pick_dtype(where, dtype))
            return cls(policy, cache_gb=cache_gb, compute=compute)

        compute = ComputeThread()
        return compute.call(load)

    async def generate(self, request: Request, on_token: Callable[[Token], None] | None = None) -> Generation:
        self._check(request)
        sequence = Decoding.begin(request, self.policy)
        result = asyncio.get_running_loop().create_future()
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        try:
            with self._open.add() as served:
                self._callers[sequence] = _Caller(result=result, on_token=on_token, served=served)
                return await result
        finally:
            self._callers.pop(sequence, None)

    async def update_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Takes effect between two steps. Requests in flight go on, their context recomputed by the new weights."""
        tensors = await self._compute.run(weights.changed) if isinstance(weights, Weights) else weights
        self._loader.check(tensors)

        @torch.no_grad()
        def swap() -> None:
            has_grown = self._loader.load(tensors)
            if has_grown and isinstance(self.decoder, TreeDecoder) and self.decoder.passes.graphs:
                self.decoder.passes.graphs.clear()
            self.decoder.clear()
            self.version = version

        await self._compute.run(swap)

    def _check(self, request: Request) -> None:
        config = self.policy.model.config
        request.check(config.get_text_config().vocab_size, context_length(config), self.policy.banned_ids)
        length = len(request.prompt) + request.sampling.max_new_tokens
        if length > (capacity := self.decoder.capacity):
            raise RequestTooLong(f"the request needs {length} tokens, and the cache holds {capacity}: raise cache_gb")

    async def _run(self) -> None:
        while batch := [sequence for sequence, caller in self._callers.items() if not caller.result.done()]:
            try:
                tokens = await self._compute.run(self._step, batch)
            except Exception as error:
                failure = EngineError(f"generation failed: {type(error).__name__}: {error}")
                failure.__cause__ = error
                for sequence in batch:
                    self._fail(sequence, failure)
                continue
            if tokens is None:
                await asyncio.sleep(POLL_SECONDS)
            for sequence, token in tokens or ():
                try:
                    self._deliver(sequence, token)
                except Exception as error:
                    self._fail(sequence, error)
            self._open.report_unserved()

    @torch.no_grad()
    def _step(self, batch: list[Decoding]) -> list[tuple[Decoding, Token]] | None:
        """The tokens that one pass samples, or None if there was nothing to compute."""
        for sequence in set(self._running).difference(batch):
            self.decoder.release(sequence)
        self._running = batch
        try:
            logits, rows = self.decoder.step(batch)
        except BaseException:
            self.decoder.clear()  # the cache may list nodes that were never computed
            raise
        if logits is None:
            return None
        sampled: list[tuple[Decoding, Token]] = []
        while rows:
            tokens = self._sample(logits, rows)
            sampled += tokens.items()
            if not all(math.isfinite(token.logprob) for token in tokens.values()):
                self.decoder.clear()  # such values would spoil whoever has their pages next
                break
            going_on = [sequence for sequence in rows if not sequence.is_over(self._end_ids)]
            rows = {each: row for each in going_on if (row := self.decoder.drafted_row(each)) is not None}
        return sampled

    def _sample(self, logits: Tensor, rows: dict[Decoding, int]) -> dict[Decoding, Token]:
        """Draw one token for each sequence, and append it."""
        tokens = dict(zip(rows, sample(logits, rows, self.policy.banned_ids, self.version), strict=True))
        if self.policy.routers:
            for sequence, experts in zip(rows, self.decoder.experts(list(rows)), strict=True):
                tokens[sequence] = tokens[sequence]._replace(routes=Routes(sequence.routes_from, experts))
                sequence.routes_from += len(experts)
        for sequence, token in tokens.items():
            sequence.append(token.id)
        return tokens

    def _deliver(self, sequence: Decoding, token: Token) -> None:
        caller = self._callers.get(sequence)
        if caller is None or caller.result.done():
            return
        if sequence.matcher and sequence.matcher.error:
            raise sequence.matcher.error
        if not math.isfinite(token.logprob):
            raise EngineError("the model's logits are not finite")
        caller.served()
        caller.tokens.append(token)
        if caller.on_token:
            caller.on_token(token)
        finish = sequence.request.finish(caller.tokens, self._end_ids)
        if finish and not caller.result.done():
            caller.result.set_result(Generation(tokens=caller.tokens, finish=finish))

    def _fail(self, sequence: Decoding, error: Exception) -> None:
        caller = self._callers.get(sequence)
        if caller and not caller.result.done():
            caller.result.set_exception(error)
