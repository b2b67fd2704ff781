"""Layers for decoding on x86 CPUs, where repacking weights and calling small operations cost more than the sums."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from agentrl.models.attention import TreePlan
from agentrl.private_apis.torch import onednn_linear, onednn_pack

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
            return torch.cat(parts) if parts[1:] else parts[0]

        self.weight = onednn_pack(joined(self._weights), TYPICAL_BATCH)
        self.bias = joined(self._biases).clone() if self._biases else None

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self.weight.shape[0])
        return onednn_linear(inputs, self.weight, self.bias)


class FusedLayer:
    """The forward pass of a Llama-style decoder layer, in half as many operations."""

    KINDS = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")

    def __init__(self, layer: Any, names: Mapping[Tensor, str]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        inputs = [attention.q_proj, attention.k_proj, attention.v_proj]
        parts = inputs, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]
        self.replaced = [linear for part in parts for linear in part]
        self.linears = [PackedLinear(part, names) for part in parts]
        self._attention, self._norms = attention, (layer.input_layernorm, layer.post_attention_layernorm)
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self._heads = [linear.out_features // attention.head_dim for linear in inputs[:2]]

    @classmethod
    def fits(cls, layer: Any) -> bool:
        return type(layer).__name__ in cls.KINDS and layer.self_attn.config.hidden_act == "silu"

    def __call__(
        self, hidden_states: Tensor, *_: Any, position_embeddings: tuple[Tensor, Tensor], tree: TreePlan, **__: Any
    ) -> Tensor:
        inputs, output, gate_and_up, down = (linear.forward for linear in self.linears)
        attention, (heads, key_heads), width = self._attention, self._heads, self._attention.head_dim
        projected = inputs(_norm(self._norms[0], hidden_states)).view(-1, heads + 2 * key_heads, width)
        both, value = projected.split_with_sizes((heads + key_heads, key_heads), 1)
        if self._head_norms:
            both = torch.cat(list(map(_norm, self._head_norms, both.split_with_sizes(self._heads, 1))), 1)
        cos, sin = position_embeddings
        first, second = both.chunk(2, 2)
        both = (both * cos.view(-1, 1, width)).addcmul_(torch.cat([-second, first], 2), sin.view(-1, 1, width))
        query, key = both.split_with_sizes(self._heads, 1)
        attended = tree.attend(attention.layer_idx, query, key, value, attention.scaling)
        hidden_states = output(attended.view(1, -1, heads * width)).add_(hidden_states)
        gate, up = gate_and_up(_norm(self._norms[1], hidden_states)).chunk(2, 2)
        return down(silu(gate).mul_(up)).add_(hidden_states)


def _norm(module: Any, inputs: Tensor) -> Tensor:
    return rms_norm(inputs, inputs.shape[-1:], module.weight, module.variance_epsilon)
