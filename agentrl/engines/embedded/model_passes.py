"""Running the model on pieces of cached paths."""

import warnings
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from agentrl.engines.embedded.bag_attention import BagStore
from agentrl.engines.embedded.cuda_graphs import SIGHTINGS, CudaRecorder, DecodeGraphs, NewRecorder, padded_rows
from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.embedded.flex_attention import PAGE_SIZE, FlexStore
from agentrl.engines.embedded.pages import PageStore, PathPiece
from agentrl.engines.embedded.prefix_cache import Path, PrefixCache
from agentrl.engines.embedded.recurrent_states import StatePool
from agentrl.engines.protocol import Request
from agentrl.models.attention import agree
from agentrl.models.flex_kernel import SMALLEST_HEAD
from agentrl.models.hardware import upload
from agentrl.models.policy import Policy
from agentrl.models.routers import choosing
from agentrl.models.routes import Recording
from agentrl.sampling import Sampling

TRIAL_IDS = list(range(11, 16 + SIGHTINGS))
TRIAL_PROMPT = 3


class ModelPasses:
    """Holds what the model keeps on its device between passes."""

    def __init__(
        self,
        policy: Policy,
        store: PageStore,
        states: int,
        recorder: NewRecorder | None = None,
        routes: Recording | None = None,
    ) -> None:
        """It keeps at most `states` recurrent states. With a `recorder`, decoding steps are replayed as graphs."""
        self.policy = policy
        self.store = store
        self._routes = routes
        self.states = StatePool(states, policy.device) if policy.recurrent else None
        self.graphs = DecodeGraphs(policy, store, self.states, recorder, routes) if recorder else None

    def logits(self, pieces: Sequence[PathPiece], slots: Collection[int], wanted_states: Sequence[int] = ()) -> Tensor:
        """Compute the pieces, and return the logits after each of `slots`."""
        decoding = [piece for piece in pieces if piece.is_decoding]
        prompts = sorted((piece for piece in pieces if not piece.is_decoding), key=len)
        graphs = None if prompts else self.graphs
        self.store.reserve(max(int(piece.path.table[0].max()) for piece in pieces))
        mixers = None
        if self.states:
            width = padded_rows(len(decoding)) if graphs else len(decoding)
            decoding, mixers = self.states.arrange(decoding, width, prompts, wanted_states)
        ordered = [*decoding, *prompts]
        computed = np.concatenate([piece.slots for piece in ordered])
        places = {slot: place for place, slot in enumerate(computed.tolist())}
        rows = [places[slot] for slot in slots]
        if graphs and (logits := graphs.logits(decoding, rows)) is not None:
            return logits
        windows = set(self.policy.windows or ())
        kernels = {window: self.store.attention(decoding, prompts, window) for window in windows}
        plan = self.policy.plan((), upload(computed, self.policy.device), self.store, kernels, mixers)
        with choosing(self._routes.into(plan.slots) if self._routes else None):
            return self.policy.logits([piece.span() for piece in ordered], rows, plan=plan)


def measured(policy: Policy) -> ModelPasses:
    """Passes that have run once, and so show the size of a token and of a state. Models lay those out in many ways."""
    passes = ModelPasses(policy, BagStore(len(TRIAL_IDS), 1, policy.device), 1)
    passes.logits(_trial_pieces(policy, 1)[:1], [])
    return passes


def flex_works(policy: Policy, sample: PageStore) -> bool:
    """Whether FlexAttention compiles for this model and device, and is right. `sample` is from `measured`."""
    if not sample.layers or min(part[0, 0].numel() for layer in sample.layers for part in layer) < SMALLEST_HEAD:
        return False
    try:
        exact = _is_exact(ModelPasses(policy, FlexStore(1, PAGE_SIZE, policy.device), 4), _plain_logits(policy))
        problem = None if exact else "its results differ"
    except RuntimeError as error:  # as all of the compiler's errors are
        problem = f"{error!s:.300}"
    if problem:
        warnings.warn(f"generation is slower, since it cannot use FlexAttention: {problem}", stacklevel=1)
    return problem is None


def with_cpu_kernels(policy: Policy, page_size: int) -> type[BagStore]:
    """Put compiled kernels into the model, unless it then gives other logits. Returns the kind of store to use."""
    sample = measured(policy).store
    expected = _plain_logits(policy)
    with ExitStack() as undo:
        try:
            from agentrl.engines.embedded.kernels.install import install_kernels
            from agentrl.engines.embedded.kernels.store import KernelStore

            install_kernels(policy.model, undo)
            store = KernelStore if KernelStore.suits(sample, page_size) else BagStore
            if _is_exact(ModelPasses(policy, store(len(TRIAL_IDS), page_size, policy.device), 4), expected):
                undo.pop_all()
                return store
            problem = "their results differ"
        except Exception as error:  # Numba may be missing, or fail to compile
            problem = f"{type(error).__name__}: {error!s:.300}"
    warnings.warn(f"generation is slower, since it cannot use its compiled kernels: {problem}", stacklevel=1)
    return BagStore


def exact_recorder(policy: Policy) -> NewRecorder | None:
    """What records decoding steps, if a graph is right on a token that it was not recorded with."""
    if policy.stages:  # their frequencies are chosen on the host
        return None
    recorder = partial(CudaRecorder, policy.device)
    passes = ModelPasses(policy, FlexStore(1, PAGE_SIZE, policy.device), 4, recorder)
    try:
        return recorder if _is_exact(passes, _plain_logits(policy)) else None
    except RuntimeError:
        return None


def _is_exact(passes: ModelPasses, expected: Tensor) -> bool:
    """Whether a prompt and a few decoding steps give the logits of one plain pass."""
    policy = passes.policy
    prompt, *steps = _trial_pieces(policy, passes.store.page_size)
    passes.logits([prompt], [])
    if passes.graphs:
        passes.graphs.check_recordable(steps[:1])
    found = [passes.logits([piece], [piece.last]) for piece in steps]
    return agree(torch.cat(found), expected, 30 if any(policy.large_scores.values()) else 1)


def _plain_logits(policy: Policy) -> Tensor:
    return policy.logits([policy.probe(TRIAL_IDS)], range(TRIAL_PROMPT, len(TRIAL_IDS)))


def _trial_pieces(policy: Policy, page_size: int) -> list[PathPiece]:
    sequence = Decoding.begin(Request(prompt=policy.probe(TRIAL_IDS).ids, sampling=Sampling(max_new_tokens=1)), policy)
    path = Path(sequence.longest)
    PrefixCache(len(TRIAL_IDS), page_size, lambda slots: None).grow(path, sequence.keys)
    return [
        PathPiece(sequence, path, 0, TRIAL_PROMPT),
        *(PathPiece(sequence, path, depth, depth + 1) for depth in range(TRIAL_PROMPT, len(path))),
    ]
