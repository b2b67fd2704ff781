"""Stand-ins on a CPU for the GPU kernels. Each does what its library documents, in the plainest way."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, BlockMask
from torch.nn.functional import normalize

from agentrl.models import flex_kernel


def flex_attention(query, key, value, score_mod, block_mask, scale, *, enable_gqa, return_aux):
    """As the trainer calls it."""
    assert block_mask.seq_lengths == (query.shape[2], key.shape[2]) and enable_gqa and return_aux.lse
    output, totals = attend(block_mask, score_mod, scale, query, key, value)
    return output, AuxOutput(lse=totals)


def attend(mask: BlockMask, score_mod, scale: float, query: Tensor, key: Tensor, value: Tensor):
    """FlexAttention's output and its log-sum-exp, a block of queries at a time."""
    heads = torch.arange(query.shape[1])[:, None, None]
    key_heads = heads[:, 0] // (query.shape[1] // key.shape[1])
    outputs = []
    totals = []
    for row in range(len(query)):
        batch = torch.tensor(row)
        for block, queries in enumerate(torch.arange(query.shape[2]).split(mask.BLOCK_SIZE[0])):
            slots, visible = _visible(mask, row, block, queries)
            keys, values = (part[row % len(part), key_heads, slots].float() for part in (key, value))
            scores = query[row, :, queries].float() @ keys.mT * scale
            if score_mod:
                scores = score_mod(scores, batch, heads, queries[:, None], slots)
            sees_any = visible.any(1, keepdim=True)
            scores = scores.masked_fill(~visible & sees_any, -torch.inf)
            outputs.append(scores.softmax(2) @ values * sees_any)
            totals.append(scores.logsumexp(2).masked_fill(~sees_any[:, 0], -torch.inf))
    output, total = (torch.cat(parts, 1).unflatten(1, (len(query), -1)).transpose(0, 1) for parts in (outputs, totals))
    return output.to(query.dtype).contiguous(), total.contiguous()


def _visible(mask: BlockMask, row: int, block: int, queries: Tensor) -> tuple[Tensor, Tensor]:
    """The keys that these queries read, and `[query, key]`: which see which. In a full block, all do."""

    def listed(counts: Tensor | None, indices: Tensor) -> Tensor:
        if counts is None:
            return torch.arange(0)
        at = row % len(counts), 0, block
        width = mask.BLOCK_SIZE[1]
        slots = (indices[at][: counts[at], None] * width + torch.arange(width)).flatten()
        return slots[slots < mask.seq_lengths[1]]

    masked = listed(mask.kv_num_blocks, mask.kv_indices)
    full = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    visible = mask.mask_mod(torch.tensor(row), torch.tensor(0), queries[:, None], masked).expand(len(queries), -1)
    seen = visible.any(0)
    return torch.cat([masked[seen], full]), torch.cat([visible[:, seen], visible.new_ones(len(queries), len(full))], 1)


def _recurrence(query, key, value, g, beta, scale, state):
    """Token by token: decay the state, write to it, read it. With `beta`, what is written is a correction."""
    dtype = query.dtype
    query, key, value = query.float(), key.float(), value.float()
    query, key = (part.repeat_interleave(value.shape[2] // key.shape[2], 2) for part in (query, key))
    if state is None:
        state = value.new_zeros(len(key), *key.shape[2:], value.shape[3])
    decays = g.float().exp().reshape(*value.shape[:3], -1, 1)
    outputs = []
    for at in range(key.shape[1]):
        state = state * decays[:, at]
        written = value[:, at]
        if beta is not None:
            written = (written - (state * key[:, at, ..., None]).sum(-2)) * beta[:, at, :, None]
        state = state + key[:, at, ..., None] * written[:, :, None]
        outputs.append((state * query[:, at, ..., None]).sum(-2) * scale)
    return torch.stack(outputs, 1).to(dtype), state


def delta_rule(q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel):
    assert output_final_state and use_qk_l2norm_in_kernel
    q, k = (normalize(part.float(), dim=-1).to(part.dtype) for part in (q, k))
    return _recurrence(q, k, v, g, beta, k.shape[-1] ** -0.5, initial_state)


def simple_gla(q, k, v, g, *, scale, initial_state, output_final_state):
    assert output_final_state
    return _recurrence(q, k, v, g, None, scale, initial_state)


def fla(family, name):
    return simple_gla if family == "simple_gla" else delta_rule


def stand_in_for_flex(monkeypatch):
    monkeypatch.setattr(flex_kernel, "compiled", lambda function: function)
    monkeypatch.setattr(flex_kernel, "flex_attention", flex_attention)
