"""Float32 master weights and their AdamW, on the device or on the host."""

import math
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch
from torch import Tensor

from agentrl.runs.backend_state import Corner, read_state, write_state
from agentrl.trainers.torch.config import TorchConfig
from agentrl.trainers.torch.gradient_sums import GradientSum
from agentrl.trainers.torch.offload import Offload
from agentrl.trainers.torch.sharding import Sharding


class MasterOptimizer:
    """Gradients always add up on the device. With `offload_optimizer`, each goes to the host only for its step."""

    def __init__(
        self, groups: list[tuple[dict[str, Tensor], float]], config: TorchConfig, sharding: Sharding, offload: Offload
    ) -> None:
        """Each group is some float32 parameters and their learning rate. Groups are clipped apart."""
        self._groups = groups
        self._config = config
        self._sharding = sharding
        self._offload = offload
        self._writing: Future[None] | None = None
        self._staging = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.working = {name: parameter for parameters, _ in groups for name, parameter in parameters.items()}
        self.masters: dict[str, Tensor] = {}
        """Of each trained parameter, the part that this rank holds."""
        self.sums: dict[str, Tensor] = {}
        """Tensors on the device, whose `grad` is each master's gradient."""
        self.unsharded_sums: dict[Tensor, GradientSum] = {}
        """By parameter, for those that this process holds whole."""
        for name, parameter in self.working.items():
            part = sharding.part(parameter)
            self.masters[name] = part.to("cpu", copy=True) if config.offload_optimizer else part
            self.sums[name] = part.new_empty(()).expand(part.shape) if config.offload_optimizer else part
            if not sharding.is_sharded(parameter):
                self.unsharded_sums[parameter] = GradientSum(self.sums[name])
                parameter.register_post_accumulate_grad_hook(self.unsharded_sums[parameter].take)
        masters = [{"params": [self.masters[name] for name in parameters]} for parameters, _ in groups]
        self.adamw = torch.optim.AdamW(masters, weight_decay=config.weight_decay, fused=True)

    def zero_grad(self) -> None:
        for total in self.sums.values():
            total.grad = None

    def scale_gradients(self, factor: float) -> None:
        """Scale what has added up since `zero_grad`. Until `clip`, FSDP keeps its share on the working parameters."""
        for holder in (*self.sums.values(), *self.working.values()):
            if holder.grad is not None:
                self._sharding.part(holder.grad).mul_(factor)

    def clip(self) -> list[float]:
        """Sum the gradients over the ranks, and clip them. Returns each group's norm before that."""
        sharding = self._sharding
        sharding.sum_gradients((self.working[name], total) for name, total in self.sums.items())
        norms = []
        for parameters, _ in self._groups:
            owned = [self.sums[name].grad for name, parameter in parameters.items() if sharding.owns(parameter)]
            own = torch.nn.utils.get_total_norm([gradient for gradient in owned if gradient is not None])
            norms.append(math.sqrt(sharding.total({"square": own.item() ** 2})["square"]))
            if norms[-1] > self._config.max_grad_norm:
                sums = [self.sums[name] for name in parameters]
                torch.nn.utils.clip_grads_with_norm_(sums, self._config.max_grad_norm, own.new_full((), norms[-1]))
        return norms

    def step(self, share: float) -> None:
        """Take a step at this share of each group's learning rate."""
        self.wait_for_writer()
        for group, (_, learning_rate) in zip(self.adamw.param_groups, self._groups, strict=True):
            group["lr"] = learning_rate * share
        if self._config.offload_optimizer:
            # One at a time, so that the host never holds a second copy of all the gradients.
            for name, master in self.masters.items():
                if (gradient := self.sums[name].grad) is not None:
                    master.grad = self._on_host(gradient, gradient.dtype)
                    self.adamw.step()
                    master.grad = None
        else:
            self.adamw.step()
        self._refresh_working_copy()

    def on_device(self) -> list[Tensor]:
        """The masters and AdamW's state, unless they live on the host."""
        if self._config.offload_optimizer:
            return []
        return [*self.masters.values(), *(value for each in self.adamw.state.values() for value in each.values())]

    def start_save(self, folder: Path) -> None:
        """Write on another thread. Nothing is copied: whatever would change the state waits for the writer instead."""
        self.wait_for_writer()
        sharding = self._sharding
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.working.items():
            parts = {"weight": self.masters[name], **self.adamw.state.get(self.masters[name], {})}
            if sharding.owns(parameter):
                tensors |= {f"{part}/{name}": self._offload.readable(value) for part, value in parts.items()}
        writer = ThreadPoolExecutor(1, thread_name_prefix="agentrl-checkpoint")
        self._writing = writer.submit(write_state, folder, sharding.rank, sharding.size, tensors, self._corners())
        writer.shutdown(wait=False)

    def is_saving(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def finish_save(self) -> None:
        """Wait for the last `start_save`, and raise its error."""
        assert self._writing
        self._writing.result()

    def wait_for_writer(self) -> None:
        wait([self._writing] if self._writing else [])

    def load(self, folder: Path) -> None:
        def target(part: str, name: str, is_scalar: bool) -> Tensor:
            master = self.masters[name]
            if part == "weight":
                return master
            state = self.adamw.state[master]
            if part not in state:
                state[part] = master.new_zeros(() if is_scalar else master.shape)
            return state[part]

        self.wait_for_writer()
        self.adamw.state.clear()
        read_state(folder, self._corners(), target)
        self._refresh_working_copy()

    def _corners(self) -> Mapping[str, Corner]:
        return {name: self._sharding.corner(parameter) for name, parameter in self.working.items()}

    @torch.no_grad()
    def _refresh_working_copy(self) -> None:
        """A float32 parameter on the device is its own master."""
        for name, parameter in self.working.items():
            part = self._sharding.part(parameter)
            if self._config.offload_optimizer:
                part.copy_(self._on_host(self.masters[name], part.dtype))
            elif parameter.dtype != torch.float32:
                part.copy_(self.masters[name])

    def _on_host(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy that lasts until the next. All use one pinned buffer, since fresh memory is several times slower."""
        if self._sharding.device.type == "cpu":
            return tensor
        size = tensor.numel() * dtype.itemsize
        if len(self._staging) < size:
            self._staging = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return self._staging[:size].view(dtype).view(tensor.shape).copy_(tensor)
