"""The scans of recurrent layers on a GPU: the gated delta rule, Kimi's, and Mamba-2's.

transformers takes flash-linear-attention (fla) for the first two whenever it imports. That fails on a CPU in 5.17, is
too coarse for float32, and has no way back where fla refuses a backward pass, as with older Tritons on an H100. So each
call comes through here, and takes fla only in bfloat16, on a GPU, and after a trial against transformers' plain code.
"""

import inspect
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

from agentrl.models.attention import agree, apart_from_checkpoints
from agentrl.private_apis.transformers import plain_version

FLA_DEVICES = {"cuda"}
PLAIN_DEVICES = {"cpu"}
"""Passes are short there, so the plain code takes them whole."""
SEGMENT = 256
"""On a GPU the plain code takes this many tokens at a time. Its backward pass is quadratic in them."""
MAMBA_SEGMENT = 2048
"""fla takes Mamba's queries and keys only with a copy for each head, which is too large to keep."""
TRIAL_TOKENS = 150

counted_for: ContextVar[str | None] = ContextVar("counted_for", default=None)
"""The kind of device that a pass on the meta device stands for."""

Arguments = dict[str, Any]
_verdicts: dict[tuple[Any, ...], bool] = {}
"""Whether fla is right, for each scan and shape of layer that was tried."""


def _fla(family: str, name: str) -> Callable[..., Any]:
    return vars(import_module(f"fla.ops.{family}"))[name]


def _delta_by_fla(family: str, name: str, query: Tensor, key: Tensor, value: Tensor, **others: Any) -> Any:
    others.pop("chunk_size", None)
    return _fla(family, name)(query, key, value, **others)


def _mamba_by_fla(hidden_states: Tensor, dt: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    """Mamba-2 is linear attention with one decay for each head: C is its query, B its key."""
    steps = dt if given["dt_bias"] is None else dt + given["dt_bias"].to(dt.dtype)
    steps = (softplus(steps) if given["dt_softplus"] else steps).clamp(*given["dt_limit"]).float()
    repeats = hidden_states.shape[2] // given["B"].shape[2]
    query, key = (given[name].bfloat16().repeat_interleave(repeats, 2) for name in "CB")
    value = (hidden_states * steps[..., None]).bfloat16()
    before = given["initial_states"]
    output, state = _fla("simple_gla", "chunk_simple_gla")(
        query,
        key,
        value,
        given["A"] * steps,
        scale=1.0,
        initial_state=None if before is None else before.mT.float(),
        output_final_state=True,
    )
    skipped = 0 if given["D"] is None else given["D"].float()[:, None] * hidden_states
    return output.float() + skipped, state.mT


@dataclass(frozen=True)
class ScanKind:
    """A kind of scan, by the names of its arguments in transformers."""

    by_fla: Callable[..., Any]
    by_token: tuple[str, ...] = ("query", "key", "value", "g", "beta")
    state: str = "initial_state"
    gives_state: str = "output_final_state"
    is_mamba: bool = False
    is_step: bool = False
    """Whether it is for decoding one token, and so needs no gradient."""


KINDS = {
    "torch_chunk_gated_delta_rule": ScanKind(partial(_delta_by_fla, "gated_delta_rule", "chunk_gated_delta_rule")),
    "torch_recurrent_gated_delta_rule": ScanKind(
        partial(_delta_by_fla, "gated_delta_rule", "fused_recurrent_gated_delta_rule"), is_step=True
    ),
    "chunk_kimi_delta_attention": ScanKind(partial(_delta_by_fla, "kda", "chunk_kda")),
    "recurrent_kimi_delta_attention": ScanKind(partial(_delta_by_fla, "kda", "fused_recurrent_kda"), is_step=True),
    "mamba2_chunk_scan": ScanKind(
        _mamba_by_fla, ("hidden_states", "dt", "B", "C"), "initial_states", "return_final_states", is_mamba=True
    ),
}


def route_scans(model: Any) -> None:
    """Put a `Scan` in place of each scan that the model's code calls. That lasts for the rest of the process."""
    for source in {type(module).__module__ for module in model.modules()}:
        names = vars(sys.modules[source])
        for name in KINDS.keys() & names.keys():
            if not isinstance(names[name], Scan):
                names[name] = Scan(KINDS[name], names[name])


class Scan:
    """Stands in for one of transformers' functions, and gives its results."""

    def __init__(self, kind: ScanKind, stock: Callable[..., Any]) -> None:
        self._kind = kind
        self._stock = stock
        self._plain = plain_version(stock)
        self._signature = inspect.signature(self._plain)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(kwargs.get(name) is not None for name in ("cu_seqlens", "seq_idx")):  # another library's packed row
            return self._stock(*args, **kwargs)
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = {name: each for name, each in bound.arguments.items() if name != "kwargs"}
        tokens = given[self._kind.by_token[0]]
        if (counted_for.get() or tokens.device.type) in PLAIN_DEVICES:
            return self._plain(**given)
        kind = self._kind
        with_state = given | {kind.gives_state: True}
        if not self._fla_suits(given, tokens):
            output, state = self._by_segments(self._plain, SEGMENT, with_state)
        elif kind.is_mamba:
            output, state = self._by_segments(kind.by_fla, MAMBA_SEGMENT, with_state)
        else:
            output, state = kind.by_fla(**with_state)
        if given[kind.gives_state]:
            return output, state
        return output if kind.is_mamba else (output, None)

    def _by_segments(self, function: Callable[..., Any], length: int, given: Arguments) -> tuple[Tensor, Tensor]:
        """Keeps little but the inputs, and runs each segment again in the backward pass."""
        kind = self._kind
        state = given.pop(kind.state)
        segments = zip(*(given.pop(name).split(length, 1) for name in kind.by_token), strict=True)

        def scan(before: Tensor | None, *tokens: Tensor) -> Any:
            return function(**given, **dict(zip(kind.by_token, tokens, strict=True)), **{kind.state: before})

        outputs = []
        for tokens in segments:
            if torch.is_grad_enabled():
                output, state = checkpoint(scan, state, *tokens, use_reentrant=False, preserve_rng_state=False)
            else:
                output, state = scan(state, *tokens)
            outputs.append(output)
        return torch.cat(outputs, 1), state

    def _fla_suits(self, given: Arguments, tokens: Tensor) -> bool:
        learns = torch.is_grad_enabled()
        # Falcon-H1's inputs are float32 even where its weights are not.
        in_bfloat16 = any(each.dtype == torch.bfloat16 for each in given.values() if isinstance(each, Tensor))
        if tokens.device.type not in FLA_DEVICES or not in_bfloat16 or (learns and self._kind.is_step):
            return False
        case = (self._plain, tokens.device, learns, *(given[name].shape[2:] for name in self._kind.by_token))
        if case not in _verdicts:
            problem = self._problem(given, learns)
            if problem:
                warnings.warn(f"recurrent layers are slower without flash-linear-attention: {problem}", stacklevel=1)
            _verdicts[case] = problem is None
        return _verdicts[case]

    def _problem(self, given: Arguments, learns: bool) -> str | None:
        try:
            with apart_from_checkpoints():
                return None if self._is_exact(given, learns) else "its results differ"
        except ImportError as error:
            return f"{error}. Install agentrl's `fla` extra"
        except Exception as error:  # Triton's errors share no narrower base
            return f"{error!s:.300}"

    def _is_exact(self, given: Arguments, learns: bool) -> bool:
        """Whether fla goes on from a state as the plain code does, and hands back the gradient of that state."""
        kind = self._kind
        generator = torch.Generator().manual_seed(0)

        def sample(name: str, like: Tensor) -> Tensor:
            shape = (1, 2 if kind.is_step else TRIAL_TOKENS, *like.shape[2:]) if name in kind.by_token else like.shape
            values = torch.randn(shape, generator=generator)
            return {"g": -values.abs() / 32, "A": -values.abs() / 32, "beta": values.sigmoid()}.get(name, values).to(
                like
            )

        tensors = {name: sample(name, each) for name, each in given.items() if isinstance(each, Tensor)}
        trial: Arguments = given | tensors | {kind.gives_state: True, kind.state: None}
        with torch.no_grad():
            trial[kind.state] = self._plain(**trial)[1].contiguous()
        inputs = [trial[name].requires_grad_(learns) for name in (*kind.by_token, kind.state)]
        found, expected = ([*scan(**trial)] for scan in (kind.by_fla, self._plain))
        upstream = [sample("upstream", each) for each in expected]
        for results in (found, expected) if learns else ():
            results += torch.autograd.grad(results, inputs, upstream)
        return all(agree(ours.bfloat16(), plain.bfloat16()) for ours, plain in zip(found, expected, strict=True))
