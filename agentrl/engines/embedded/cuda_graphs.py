"""Decoding steps as CUDA graphs. Launching a step's kernels one by one takes far longer than running them."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from agentrl.engines.embedded.flex_attention import FlexRows
from agentrl.engines.embedded.pages import PageStore, PageTable, PathPiece
from agentrl.engines.embedded.recurrent_states import StatePass, StatePool
from agentrl.models.attention_blocks import power_of_two
from agentrl.models.hardware import upload
from agentrl.models.policy import Policy
from agentrl.models.routers import choosing
from agentrl.models.routes import Recording
from agentrl.private_apis.torch import tree_leaves, tree_map

MAX_GRAPHS = 256
SIGHTINGS = 3
"""Recording costs several steps, so it waits until a shape has come up this often."""
FEWEST_COLUMNS = 64
"""Of a page table. Its padding is never read, so few widths are needed."""

Forward = Callable[[], Tensor]
NewRecorder = Callable[[], Callable[[Forward, Forward], Forward]]


class CudaRecorder:
    """Records graphs. They share their memory, so each one's result must be read before another runs."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, rehearse: Forward, step: Forward) -> Forward:
        """Record `step` without running it. `rehearse` does the same work, but changes no recurrent state."""
        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            rehearse()  # libraries set themselves up for a stream on first use, which a graph cannot hold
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


def padded_rows(count: int) -> int:
    """The size of the graph that serves so many rows. It is at most twice as many."""
    return max(2, power_of_two(count))


class DecodeGraphs:
    """A graph reads its inputs from fixed tensors. Sizes are rounded up, and extra rows write to the scratch page."""

    def __init__(
        self,
        policy: Policy,
        store: PageStore,
        states: StatePool | None,
        recorder: NewRecorder,
        routes: Recording | None = None,
    ) -> None:
        self._routes = routes
        self._policy = policy
        self._store = store
        self._states = states
        self._recorder = recorder
        self._failed = False
        self._outputs: dict[int, Tensor] = {}
        """By number of rows. With one for each graph, their logits could add up to gigabytes."""
        self.clear()

    def logits(self, pieces: Sequence[PathPiece], rows: Sequence[int]) -> Tensor | None:
        """The logits from a graph, or None if there is none for this step."""
        if self._failed:
            return None
        if self._allocation != self._current_allocation():  # graphs hold the addresses of the cache's tensors
            self.clear()
        inputs = self._inputs(pieces)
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
            step = partial(self._forward, *tree_map(lambda leaf: next(parts).view(leaf.shape), inputs))
            try:
                self._graphs[shapes] = fixed, self._record(partial(step, rehearsal=True), step)
            except RuntimeError as error:  # out of memory, or disturbed by another thread
                warnings.warn(f"decoding goes on without CUDA graphs: {error}", stacklevel=1)
                self._failed = True
                self.clear()
                return None
        fixed, replay = self._graphs[shapes]
        fixed.copy_(flat, non_blocking=True)
        return replay().index_select(0, upload(rows, fixed.device, torch.long))

    def check_recordable(self, pieces: Sequence[PathPiece]) -> None:
        """Raises if the model reads a result back, as in routing to experts: a failed recording is hard to undo."""
        inputs = tree_map(lambda leaf: leaf.to(self._policy.device), self._inputs(pieces))
        self._forward(*inputs, rehearsal=True)  # compiling may read from the device
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._forward(*inputs, rehearsal=True)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def clear(self) -> None:
        """Forget all graphs."""
        self._record = self._recorder()
        self._allocation = self._current_allocation()
        self._graphs: dict[tuple[Any, ...], tuple[Tensor, Forward]] = {}
        self._seen: Counter[tuple[Any, ...]] = Counter()

    def _current_allocation(self) -> tuple[int, int]:
        return self._store.allocated, self._states.allocated if self._states else 0

    def _inputs(self, pieces: Sequence[PathPiece]) -> tuple[Any, ...]:
        """All in int32, so that one small upload carries them."""
        extra = padded_rows(len(pieces)) - len(pieces)

        def padded(by_row: Tensor) -> Tensor:
            return pad(by_row.int(), (0, extra))

        def widened(table: PageTable) -> PageTable:
            width = table.pages.shape[1]
            wider = (0, power_of_two(max(width, FEWEST_COLUMNS)) - width, 0, extra)
            pages, counts, depths = (pad(part, wider) for part in table[:3])
            return PageTable(pages, counts, depths, padded(table.starts))

        return (
            tree_map(padded, self._policy.token_inputs([piece.span() for piece in pieces])),
            padded(torch.tensor([piece.last for piece in pieces])),
            {window: widened(PageTable.of(pieces, window)) for window in dict.fromkeys(self._policy.windows or ())},
        )

    def _forward(
        self, tokens: dict[str, Tensor], slots: Tensor, tables: dict[int | None, PageTable], *, rehearsal: bool = False
    ) -> Tensor:
        kernels: dict[int | None, Any] = {window: FlexRows(self._store, tables[window], window) for window in tables}
        mixers = StatePass(self._states, len(slots), rehearsal=rehearsal) if self._states else None
        plan = self._policy.plan((), slots.long(), self._store, kernels, mixers)
        with plan.running(), choosing(self._routes.into(plan.slots) if self._routes else None):
            logits = self._policy.model(**tree_map(Tensor.long, tokens), use_cache=False, tree=plan).logits[0]
        if len(logits) not in self._outputs:
            self._outputs[len(logits)] = torch.empty_like(logits)
        return self._outputs[len(logits)].copy_(logits)
