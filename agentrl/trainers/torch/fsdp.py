"""The sharding of a backend under FSDP2.

Each decoder layer is a unit, and the embeddings, last norm and output projection are another. What lies outside the
decoder, such as a vision tower, stays whole on every rank: ranks call it a different number of times, so it cannot
take part in collectives. Its gradients are summed once, before the step.

Where `splits.py` splits matrices or experts, FSDP shards each rank's part further. A layer's experts are then a unit of
their own, since other ranks hold the same part of them.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import Module, Parameter

from agentrl.models.policy import Policy
from agentrl.models.pretrained import decoder_layers
from agentrl.models.tree_logprobs import FILLER, Work, logprobs_by_tree
from agentrl.runs.backend_state import Corner
from agentrl.trainers.torch.config import TorchConfig
from agentrl.trainers.torch.mesh import Block, Mesh
from agentrl.trainers.torch.sharding import Sharding
from agentrl.trainers.torch.splits import Splits, decoder_parameters

IMAGES = "mm_encoder_outputs"


class Fsdp(Sharding):
    in_actors = True

    def __init__(self, device: torch.device, config: TorchConfig | None = None) -> None:
        super().__init__(device)
        config = config or TorchConfig()
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._config = config
        self._mesh = Mesh(device, config.train_tensor_parallel, config.expert_parallel)
        self._leads_batch = self.rank % config.train_tensor_parallel == 0
        """Whether this is the first of the ranks that read its batch."""
        self._partial: set[Tensor] = set()
        self._models: list[Any] = []

    def copy(self, policy: Policy, frozen_as: torch.dtype | None = None) -> Policy:
        """The weights are not copied until `distribute` takes this rank's part of them."""
        inside = decoder_parameters(policy.model)
        ready = {
            id(p): Parameter(p.data, p.requires_grad and not frozen_as) if p.requires_grad or p in inside else p
            for p in policy.model.parameters()
        }
        return policy.copy_with(ready)

    def distribute(self, trunk: Policy, dtype: torch.dtype) -> None:
        """Shard the trunk a unit at a time, so that the device never holds more than one of them whole."""
        model = trunk.model
        castable = set(trunk.castable())
        sharded = {parameter for parameter in castable & decoder_parameters(model) if parameter.ndim}
        whole = set(model.parameters()) - sharded
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        original = type(model)
        splits = Splits.of(model, self._config)
        done: set[Parameter] = set()
        for unit in (*decoder_layers(model), model):
            fresh = [p for p in unit.parameters() if not self.is_sharded(p) and p not in done]
            for parameter in fresh:
                kept_as = dtype if parameter in castable and not parameter.requires_grad else torch.float32
                parameter.data = parameter.data.to(
                    self.device, kept_as, copy=True, memory_format=torch.contiguous_format
                )
            for experts in splits.apply(model, unit, self._mesh):
                # If the output were a view, a model that adds to it in place would lose FSDP's hook.
                experts.register_forward_hook(lambda _, args, output: output.clone())
                _shard(experts, mesh=self._mesh.expert_fsdp, mp_policy=precision)
            _shard(unit, mesh=self._mesh.fsdp, mp_policy=precision, ignored_params=whole)
            for parameter in sharded.intersection(fresh):  # FSDP has replaced them
                parameter.data = parameter.new_empty(0)
            done.update(fresh)
        # FSDP gave the model a subclass, but an exported adapter must name the original.
        type(model).__name__ = original.__name__
        type(model).__module__ = original.__module__
        _same_backward_everywhere(model)
        self._models.append(model)
        self._partial.update(map(model.get_parameter, splits.partial))

    @torch.no_grad()
    def compute_in(self, trunk: Policy, dtype: torch.dtype) -> None:
        for parameter in trunk.castable():
            if not self.is_sharded(parameter):
                parameter.data = parameter.data.to(dtype)
        # FSDP notes what is trained in its first pass, which must not be one with the adapters switched off.
        list(logprobs_by_tree(trunk, [FILLER], None, pace=self.pace))

    def is_sharded(self, parameter: Tensor) -> bool:
        return isinstance(parameter, DTensor)

    @torch.no_grad()
    def part(self, parameter: Tensor) -> Tensor:
        return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach()

    def owns(self, parameter: Tensor) -> bool:
        if not isinstance(parameter, DTensor):
            return self.rank == 0
        return self._leads_batch or not self._mesh.is_copied(parameter)

    def corner(self, parameter: Tensor) -> Corner:
        block = self._mesh.block(parameter, self.rank) if isinstance(parameter, DTensor) else ()
        return Corner(*(span.start for span in block[:2]))

    def whole(self, parameter: Tensor, part: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return part
        blocks = [self._mesh.block(parameter, rank) for rank in range(self.size)]
        padded = part.new_zeros([span.stop for span in blocks[0]])  # no block is larger than the first
        padded[_at_origin(blocks[self.rank])] = part
        parts = [torch.empty_like(padded) for _ in blocks]
        dist.all_gather(parts, padded)
        joined = part.new_empty(parameter.shape)
        for block, each in zip(blocks, parts, strict=True):
            joined[block] = each[_at_origin(block)]
        return joined

    def pace(self, needed: Work) -> Work:
        """Every pass is a collective, so all ranks agree on its kind."""
        most = torch.tensor(int(needed), device=self.device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        work = Work(int(most))
        if work is Work.NONE:
            for model in self._models:
                model.reshard()  # the outermost unit stays whole after a pass that has no backward
        return work

    def sum_gradients(self, parameters: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Copies that read the same batch get the mean of their gradients, so that rounding cannot part them."""
        shared = []
        for parameter, master in parameters:
            if self.is_sharded(parameter) and parameter.grad is not None:
                master.grad = self.part(parameter.grad)
                parameter.grad = None
            if not isinstance(parameter, DTensor) or self._mesh.is_copied(parameter):
                shared.append((parameter, master))
        reached = self._summed([master.grad is not None for _, master in shared])
        for parameter, master in compress(shared, reached):
            master.grad = torch.zeros_like(master) if master.grad is None else master.grad.contiguous()
            dist.all_reduce(master.grad, group=self._mesh.tp.get_group() if self.is_sharded(parameter) else None)
            if parameter not in self._partial:
                master.grad /= self._config.train_tensor_parallel

    def total(self, numbers: Mapping[str, float]) -> dict[str, float]:
        each: list[Any] = [None] * self.size
        dist.all_gather_object(each, dict(numbers))
        sums: Counter[str] = Counter()
        for own in each:
            sums.update(own)
        return dict(sums)

    def total_over_batches(self, numbers: Mapping[str, float]) -> dict[str, float]:
        return self.total(numbers if self._leads_batch else {})

    def _summed(self, counts: Sequence[int]) -> list[int]:
        sums = torch.tensor([*counts, 0], device=self.device)  # never empty
        dist.all_reduce(sums)
        return sums.tolist()[:-1]


def _shard(unit: Any, **options: Any) -> None:
    fully_shard(unit, **options)
    # The loss is already divided by the whole batch's size. gloo can only sum.
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # experts that one rank's tokens never reach
        unit.set_reduce_scatter_unused_params(True)


def _at_origin(block: Block) -> Block:
    """A block of the same size, in the first rows and columns."""
    return tuple(slice(span.stop - span.start) for span in block)


def _same_backward_everywhere(model: Any) -> None:
    """Make every rank run the backward pass's collectives in the same order.

    FSDP starts them when gradients reach a unit's inputs and outputs. For the whole model, that moment depends on a
    rank's images and on the size of its tree. These hooks wrap the images and the output in a function while FSDP's own
    hooks run. FSDP then sees neither, and reduces the outermost unit last.
    """

    def hide(_: Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return (args, kwargs | {IMAGES: lambda: kwargs[IMAGES]}) if IMAGES in kwargs else None

    def show(_: Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return (args, kwargs | {IMAGES: kwargs[IMAGES]()}) if IMAGES in kwargs else None

    model.register_forward_pre_hook(hide, with_kwargs=True, prepend=True)
    model.register_forward_pre_hook(show, with_kwargs=True)
    model.register_forward_hook(lambda _, args, output: lambda: output, prepend=True)
    model.register_forward_hook(lambda _, args, hidden: hidden())
