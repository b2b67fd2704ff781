"""RMS norms in one or two kernels. The stock ones take eight, and keep float32 copies for the backward pass."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import rms_norm

from agentrl.models.attention import agree
from agentrl.private_apis.torch import layer_norm_backward


class FusedRMSNorm(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.variance_epsilon = epsilon

    def forward(self, inputs: Tensor) -> Tensor:
        return self._scaled(inputs, self.weight)

    def _scaled(self, inputs: Tensor, weight: Tensor) -> Tensor:
        if not inputs.is_cuda:  # torch fuses the backward pass only on a GPU
            return _RMSNorm.apply(inputs.contiguous(), weight, self.variance_epsilon)
        return rms_norm(inputs, weight.shape, weight.to(inputs.dtype), self.variance_epsilon)


class CenteredRMSNorm(FusedRMSNorm):
    """Scales by 1 plus its weight. That sum is never held in bfloat16, which would round a small weight away."""

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_cpu:
            return self._scaled(inputs, self.weight.float() + 1)
        normed = self._scaled(inputs, torch.ones_like(self.weight))
        return torch.addcmul(normed, normed, self.weight.to(inputs.dtype))


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = inputs.to(torch.float32, copy=True)
        scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_() / len(weight) + epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return wide.mul_(scale).mul_(weight.float()).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """The backward pass of a layer norm whose mean is 0, less the term that flows through that mean."""
        inputs, weight, scale = ctx.saved_tensors
        gradient = gradients[0].contiguous()
        of_inputs, of_weight = layer_norm_backward(gradient, inputs, torch.zeros_like(scale), scale, weight.float())
        through_mean = (gradient @ weight.to(gradient.dtype)[:, None]) * scale / len(weight)
        return of_inputs.add_(through_mean.to(inputs.dtype)), of_weight.to(weight.dtype), None


@torch.no_grad()
def fuse_norms(model: Any) -> None:
    """Replaces the norms that hold one weight and give the result of one of the fused ones with it."""
    for name, module in list(model.named_modules()):
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if not (type(module).__name__.endswith("RMSNorm") and epsilon):
            continue
        has_one_weight = list(dict(module.named_parameters())) == ["weight"] and module.weight.ndim == 1
        if has_one_weight and len(inspect.signature(module.forward).parameters) == 1:
            for kind in (FusedRMSNorm, CenteredRMSNorm):
                if _is_like(module, kind, epsilon):
                    model.set_submodule(name, kind(module.weight, epsilon))
                    break


def _is_like(stock: Any, kind: type[FusedRMSNorm], epsilon: float) -> bool:
    """On the host and with a made-up weight, since a skeleton has none."""
    steps = torch.arange(len(stock.weight), device="cpu")
    weight = torch.nn.Parameter(steps.cos())
    row = steps.sin() + steps / len(steps)  # uneven, so that a norm over groups or with a mean differs
    sample = torch.stack([row, row * epsilon**0.5])[None]
    return agree(kind(weight, epsilon)(sample), functional_call(stock, {"weight": weight}, sample))
