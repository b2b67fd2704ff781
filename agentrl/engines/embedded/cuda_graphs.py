"""Decoding steps as CUDA graphs. Launching a step's kernels one by one takes far longer than running them."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from agentrl.models.attention import BlockAttention, KeyValues, agree, new_slots
from agentrl.models.attention_blocks import lay_out, power_of_two
from agentrl.models.policy import Policy
from agentrl.models.tree import Span
from agentrl.private_apis.torch import tree_leaves, tree_map

MAX_GRAPHS = 256
SIGHTINGS = 3
"""Recording costs several steps, so it waits until a shape has come up this often."""

Forward = Callable[[], Tensor]


class CudaRecorder:
    """Records graphs. They share their memory, so each one's result must be read before another runs."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Forward) -> Forward:
        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            step()  # libraries set themselves up for a stream on first use, which a graph cannot hold
        main.wait_stream(self._stream)
        # `graph` waits for the current device, and does not put the stream back if the recording fails.
        with (
            torch.cuda.device(self._stream.device),
            torch.cuda.stream(main),
            # A trainer may be using the same GPU from another thread.
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class DecodeGraphs:
    """A graph reads its inputs from fixed tensors. Sizes are rounded up, and extra rows repeat the last real one."""

    def __init__(self, policy: Policy, cache: KeyValues, recorder: Callable[[], Callable[[Forward], Forward]]) -> None:
        self._policy = policy
        self._cache = cache
        self._recorder = recorder
        self._failed = False
        self._outputs: dict[int, Tensor] = {}
        """By number of rows. With one for each graph, their logits could add up to gigabytes."""
        self.clear()

    def clear(self) -> None:
        """Forget all graphs. They hold the addresses of the cache's tensors, so call this when those move."""
        self._record = self._recorder()
        self._graphs: dict[tuple[Any, ...], tuple[Tensor, Forward]] = {}
        self._seen: Counter[tuple[Any, ...]] = Counter()

    def logits(self, spans: Sequence[Span], rows: Sequence[int]) -> Tensor | None:
        """The logits from a graph, or None if the step is not one to replay."""
        in_image = any(span.start < placed.end for span in spans for placed in span.images)
        if self._failed or in_image or any(len(span) > 1 for span in spans):
            return None
        inputs = self._inputs(spans)
        leaves = tree_leaves(inputs)
        shapes = tuple(leaf.shape for leaf in leaves)
        flat = torch.cat([leaf.flatten() for leaf in leaves])
        if shapes not in self._graphs:
            self._seen[shapes] += 1
            if self._seen[shapes] < SIGHTINGS:
                return None
            if len(self._graphs) == MAX_GRAPHS:
                self.clear()
            fixed = flat.to(self._policy.device, copy=True)
            parts = iter(fixed.split([leaf.numel() for leaf in leaves]))
            views = tree_map(lambda leaf: next(parts).view(leaf.shape), inputs)
            try:
                self._graphs[shapes] = fixed, self._record(lambda: self._keep(self._forward(*views)))
            except RuntimeError as error:  # out of memory, or disturbed by another thread
                warnings.warn(f"decoding goes on without CUDA graphs: {error}", stacklevel=1)
                self._failed = True
                self.clear()
                return None
        fixed, replay = self._graphs[shapes]
        fixed.copy_(flat, non_blocking=True)
        return replay()[list(rows)]

    def check_recordable(self, spans: Sequence[Span]) -> None:
        """Raises if the model reads a result back, as in routing to experts: a failed recording is hard to undo."""
        inputs = tree_map(lambda leaf: leaf.to(self._policy.device), self._inputs(spans))
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._forward(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def _inputs(self, spans: Sequence[Span]) -> tuple[Any, ...]:
        paths = [(span.path, 1) for span in spans]
        padded = torch.arange(power_of_two(max(len(spans), 8))).clamp_(max=len(spans) - 1)
        layouts = {window: lay_out(paths, window, rounded=True) for window in dict.fromkeys(self._policy.windows or ())}
        return (
            {name: tensor[..., padded] for name, tensor in self._policy.token_inputs(spans).items()},
            new_slots(paths)[padded],
            {window: layout._replace(places=layout.places[padded]) for window, layout in layouts.items()},
        )

    def _forward(self, tokens: dict[str, Tensor], slots: Tensor, layouts: dict[int | None, Any]) -> Tensor:
        kernels: dict[int | None, Any] = {window: BlockAttention(layout, window) for window, layout in layouts.items()}
        plan = self._policy.plan((), slots, self._cache, kernels)
        return self._policy.model(**tokens, use_cache=False, tree=plan).logits[0]

    def _keep(self, logits: Tensor) -> Tensor:
        if len(logits) not in self._outputs:
            self._outputs[len(logits)] = torch.empty_like(logits)
        return self._outputs[len(logits)].copy_(logits)


def replays_exactly(graphs: DecodeGraphs, policy: Policy, cache: KeyValues) -> bool:
    """Whether a graph matches a plain pass on a token that it was not recorded with. `cache` must hold slot 0."""
    recorded, other = ([policy.probe([11, token], start=1)] for token in (12, 13))
    try:
        graphs.check_recordable(recorded)
        for _ in range(SIGHTINGS):
            graphs.logits(recorded, [0])
        found = graphs.logits(other, [0])
    except RuntimeError:
        return False
    return found is not None and agree(found, policy.logits(other, [0], cache))
