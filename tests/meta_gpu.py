"""Loading and training as on a GPU, on the meta device, where tensors have shapes but take no memory.

All of agentrl's own code runs. The library kernels are stand-ins that allocate what the real ones do.
"""

import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import torch
import transformers as tf
from torch.optim import adam

from agentrl.models import flex_kernel, layerwise_loading, policy, scans, walk
from agentrl.trainers.backend import Batch, Needs
from agentrl.trainers.torch import backend
from tests.architectures import segment
from tests.peak_memory import PeakMemory, tensors_in

aten = torch.ops.aten
META = torch.device("meta")
FLA_CHUNK = 64


class MetaGpu(PeakMemory):
    """Counts the meta device's tensors, apart from those that stand for the host's."""

    _results: ClassVar[dict] = {}
    """Layers repeat, and torch works out most shapes in slow Python."""

    def __init__(self):
        super().__init__()
        self.on_host = weakref.WeakSet()
        self._truth = True

    def add(self, tensor):
        if tensor.is_meta and tensor.untyped_storage() not in self.on_host:
            super().add(tensor)

    def run(self, operation, arguments, options, given):
        if options.get("pin_memory"):
            pinned = operation(*arguments, **options | {"device": META, "pin_memory": False})
            self.on_host.add(pinned.untyped_storage())
            return pinned
        if not any(tensor.is_meta for tensor in given):
            return operation(*arguments, **options)
        # No tensor has a value. Every error is taken to be under its bound, so each proof at loading passes.
        if operation in (aten._local_scalar_dense.default, aten.equal.default):
            return self._truth if given[0].dtype == torch.bool or operation is aten.equal.default else 1
        self._truth = operation.overloadpacket is not aten.gt
        if operation is aten._to_copy.default and "device" in options:
            to_host = options["device"].type == "cpu"
            if to_host and given[0].numel() < 16:  # figures that Python will read
                return torch.ones(given[0].shape, dtype=given[0].dtype)
            options = options | {"device": META}
        else:
            to_host = all(tensor.untyped_storage() in self.on_host for tensor in given)
        result = self._remembered(operation, arguments, options, given)
        if to_host:
            self.on_host.update(tensor.untyped_storage() for tensor in tensors_in(result))
        return result

    def _remembered(self, operation, arguments, options, given):
        key = operation, _described(arguments), _described(tuple(options.items()))
        if key in self._results:
            layout = self._results[key]
            return given[0] if layout is None else torch.empty_strided(*layout[:2], dtype=layout[2], device=META)
        if operation is aten._grouped_mm.default:  # only its meta kernel insists on bfloat16
            halves = [each.bfloat16() for each in arguments[:2]]
            result = operation(*halves, *arguments[2:], **options).to(given[0].dtype)
        else:
            result = operation(*arguments, **options)
        if result is given[0] and torch.Tag.inplace_view not in operation.tags:
            self._results[key] = None
        elif isinstance(result, torch.Tensor) and result.untyped_storage() is not given[0].untyped_storage():
            self._results[key] = result.shape, result.stride(), result.dtype
        return result


def _described(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


class _Flex(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value):
        output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
        totals = query.new_empty(query.shape[:3], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, totals)
        return output, totals

    @staticmethod
    def backward(ctx, *_):
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


def _flex_attention(query, key, value, *_, **__):
    output, totals = _Flex.apply(query, key, value)
    return output, SimpleNamespace(lse=totals)


class _Fla(torch.autograd.Function):
    """It keeps its inputs and a triangle for each chunk, and works with the state before each chunk."""

    @staticmethod
    def forward(ctx, state, *tokens):
        tokens = [each.contiguous() for each in tokens]
        key, value = tokens[1:3]
        ctx.states = (len(key), -(-key.shape[1] // FLA_CHUNK), value.shape[2], key.shape[3], value.shape[3])
        ctx.save_for_backward(state, *tokens, value.new_empty(*value.shape[:3], FLA_CHUNK))
        _work = value.new_empty(ctx.states), value.new_empty(3, *value.shape)
        return torch.empty_like(value), value.new_empty(len(key), *ctx.states[2:], dtype=torch.float32)

    @staticmethod
    def backward(ctx, *_):
        *inputs, _ = ctx.saved_tensors
        _work = inputs[3].new_empty(2, *ctx.states), inputs[3].new_empty(6, *inputs[3].shape)
        return tuple(None if each is None else torch.empty_like(each) for each in inputs)


def as_on_a_gpu(patch, memory, *, fla=True):
    def load_model(folder, dtype=torch.float32):
        with META:
            config = tf.AutoConfig.from_pretrained(folder)
            return tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if dtype == "auto" else dtype)

    def load_on_host(folder, dtype):
        with torch.utils._python_dispatch._disable_current_modes():
            model = load_model(folder, dtype)
        memory.on_host.update(each.untyped_storage() for each in model.parameters())
        return model

    patch.setattr(policy, "load_model", load_model)
    patch.setattr(layerwise_loading, "load_model", load_on_host)
    patch.setattr(backend, "pick_device", lambda _: META)
    patch.setattr(adam, "_device_dtype_check_for_fused", lambda *_: None)
    for module in (flex_kernel, walk):
        patch.setattr(module, "FLEX_DEVICES", {"meta"})
    patch.setattr(flex_kernel, "flex_works", lambda *_: True)
    patch.setattr(flex_kernel, "compiled", lambda function: function)
    patch.setattr(flex_kernel, "flex_attention", _flex_attention)
    patch.setattr(scans, "FLA_DEVICES", {"meta"} if fla else set())
    patch.setattr(scans, "_verdicts", {})
    patch.setattr(scans.Scan, "_problem", lambda *_: None)
    patch.setattr(scans, "_fla", lambda *_: lambda *tokens, **how: _fla(*tokens, **how))


def _fla(*tokens, initial_state, **others):
    return _Fla.apply(initial_state, *tokens, *(others[name] for name in ("g", "beta") if name in others))


@dataclass
class Count:
    loading: int
    """The peak until the backend is ready."""
    resting: int
    """What it holds after a step."""
    step: int
    moved: int


def update(trainer, length):
    """One step on an episode in which every token was sampled."""
    episode = segment([1] * length, [0] + [1] * (length - 1))
    trainer.update(Batch(segments=[episode], columns={}, weights=torch.ones(length - 1)), _loss)


def _loss(logprobs, columns):
    return logprobs + columns.get("values", 0), {}


def count_step(patch, folder, settings, needs=Needs(), *, fla=True):  # noqa: B008
    """Load the model, and take a step on an episode of `max_tokens`, as in the middle of a run."""
    memory = MetaGpu()
    as_on_a_gpu(patch, memory, fla=fla)
    with memory:
        loaded = backend.load_policy(folder, settings, needs)
        assert loaded.shares_prefixes
        for parameter in loaded.model.parameters():  # a move to the meta device is no operation
            memory.on_host.discard(parameter.untyped_storage())
            memory.add(parameter)
        trainer = backend.TorchBackend.of(loaded, settings, needs)
        loading = memory.peak
        for name, master in trainer.masters.items():
            trainer.optimizer.sums[name].grad = torch.zeros(master.shape, device=META)
        trainer.optimizer.step(1.0)
        memory.peak = 0
        memory.moved = 0
        update(trainer, settings.max_tokens)
        return Count(loading=loading, resting=memory.now, step=memory.peak, moved=memory.moved)
