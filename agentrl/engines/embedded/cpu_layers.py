"""Layers for decoding on x86 CPUs, where repacking weights and calling small operations cost more than the sums."""

import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from agentrl.models.adapters import factor_names
from agentrl.models.attention import TreePlan, agree
from agentrl.models.policy import Policy
from agentrl.private_apis.torch import onednn_linear, onednn_linear_plus, onednn_pack, onednn_takes_bfloat16

TYPICAL_BATCH = 32


class PackedLinear(torch.nn.Module):
    """Linear layers that share an input, as one, in oneDNN's blocked layout."""

    def __init__(self, linears: Sequence[torch.nn.Linear], names: Mapping[Tensor, str]) -> None:
        super().__init__()
        self._dtype = linears[0].weight.dtype
        self._weights = [names[linear.weight] for linear in linears]
        self._biases = [names[linear.bias] for linear in linears if linear.bias is not None]
        self.load({names[tensor]: tensor for linear in linears for tensor in linear.parameters()})

    def load(self, weights: Mapping[str, Tensor]) -> None:
        def joined(names: list[str]) -> Tensor:
            parts = [weights[name].detach().to("cpu", self._dtype) for name in names]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        self.weight = onednn_pack(joined(self._weights), TYPICAL_BATCH)
        self.bias = joined(self._biases).clone() if self._biases else None
        self._adapter: tuple[Tensor, Tensor] | None = None

    def load_adapter(self, factors: Mapping[str, Tensor]) -> None:
        """The layers' adapters become one. They lie in one decoder layer, so all of them have one, or none has."""
        a_names, b_names = zip(*map(factor_names, self._weights), strict=True)
        if a_names[0] in factors:
            a = torch.cat([factors[name] for name in a_names])
            b = torch.block_diag(*(factors[name] for name in b_names))
            self._adapter = (a.to("cpu", self._dtype).T, b.to("cpu", self._dtype).T)

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self.weight.shape[0])
        if self._adapter:
            return onednn_linear_plus(inputs, self.weight, self.bias, inputs @ self._adapter[0] @ self._adapter[1])
        return onednn_linear(inputs, self.weight, self.bias)


class FusedLayer:
    """The forward pass of a Llama-style decoder layer, in half as many operations."""

    KINDS = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")

    def __init__(self, layer: Any, names: Mapping[Tensor, str]) -> None:
        attention = layer.self_attn
        inputs = [attention.q_proj, attention.k_proj, attention.v_proj]
        parts = inputs, [attention.o_proj], [layer.mlp.gate_proj, layer.mlp.up_proj], [layer.mlp.down_proj]
        self.replaced = [linear for part in parts for linear in part]
        self.linears = [PackedLinear(part, names) for part in parts]
        self._attention = attention
        self._norms = (layer.input_layernorm, layer.post_attention_layernorm)
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self._heads = [linear.out_features // attention.head_dim for linear in inputs[:2]]

    @classmethod
    def fits(cls, layer: Any) -> bool:
        return type(layer).__name__ in cls.KINDS and layer.self_attn.config.hidden_act == "silu"

    def __call__(
        self, hidden_states: Tensor, *_: Any, position_embeddings: tuple[Tensor, Tensor], tree: TreePlan, **__: Any
    ) -> Tensor:
        inputs, output, gate_and_up, down = (linear.forward for linear in self.linears)
        heads, key_heads = self._heads
        width = self._attention.head_dim
        projected = inputs(_norm(self._norms[0], hidden_states)).view(-1, heads + 2 * key_heads, width)
        both, value = projected.split_with_sizes((heads + key_heads, key_heads), 1)
        if self._head_norms:
            both = torch.cat(list(map(_norm, self._head_norms, both.split_with_sizes(self._heads, 1))), 1)
        cos, sin = position_embeddings
        first, second = both.chunk(2, 2)
        both = (both * cos.view(-1, 1, width)).addcmul_(torch.cat([-second, first], 2), sin.view(-1, 1, width))
        query, key = both.split_with_sizes(self._heads, 1)
        attended = tree.attend(self._attention.layer_idx, query, key, value, self._attention.scaling)
        hidden_states = output(attended.view(1, -1, heads * width)).add_(hidden_states)
        gate, up = gate_and_up(_norm(self._norms[1], hidden_states)).chunk(2, 2)
        return down(silu(gate).mul_(up)).add_(hidden_states)


def _norm(module: Any, inputs: Tensor) -> Tensor:
    return rms_norm(inputs, inputs.shape[-1:], module.weight, module.variance_epsilon)


def pack_layers(policy: Policy) -> list[PackedLinear]:
    """Replace the linear layers that a text pass calls. Others stay, since a model may read their weights directly."""
    model = policy.model
    if model.device.type != "cpu" or platform.machine() != "x86_64" or not policy.shares_prefixes:
        return []
    if model.dtype == torch.bfloat16 and not onednn_takes_bfloat16():
        return []
    names = {parameter: name for name, parameter in model.named_parameters()}
    linears = {module: name for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    called: set[torch.nn.Linear] = set()
    hooks = [module.register_forward_pre_hook(lambda module, _: called.add(module)) for module in linears]
    expected = _probe_logits(policy)
    for hook in hooks:
        hook.remove()
    packed = []
    for fused in _fuse_layers(policy, names, expected):
        packed += fused.linears
        called.difference_update(fused.replaced)
        for linear in fused.replaced:
            model.set_submodule(linears[linear], torch.nn.Identity())
    for linear in called:
        packed.append(PackedLinear([linear], names))
        model.set_submodule(linears[linear], packed[-1])
    return packed


def _fuse_layers(policy: Policy, names: Mapping[Tensor, str], expected: Tensor) -> list[FusedLayer]:
    """Fuse the layers that fit, unless the model then gives other logits."""
    layers = [module for module in policy.model.modules() if FusedLayer.fits(module)]
    for layer in layers:
        layer.forward = FusedLayer(layer, names)
    with suppress(TypeError, RuntimeError):  # a model that calls its layers in another way
        if agree(_probe_logits(policy), expected):
            return [layer.forward for layer in layers]
    for layer in layers:
        del layer.forward
    return []


def _probe_logits(policy: Policy) -> Tensor:
    return policy.logits([policy.probe(list(range(11, 19)))], range(4, 8))
