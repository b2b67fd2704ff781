"""Stand-ins on a CPU for the trainer's GPU kernels. Each does what its library documents, in the plainest way."""

from types import SimpleNamespace

import torch
from torch.nn.functional import normalize

from agentrl.models import flex_kernel, scans


def listed(counts, indices):
    """`[block, other block]`: whether a block mask's table lists it."""
    used = torch.arange(indices.shape[-1], device=counts.device) < counts[0, 0, :, None]
    return torch.zeros_like(indices[0, 0]).scatter_add(1, indices[0, 0].long(), used.int()).bool()


def flex_attention(query, key, value, score_mod, block_mask, scale, *, enable_gqa, return_aux):
    """A key counts if its block is listed as full, or is listed as partial and `mask_mod` lets it."""
    assert block_mask.seq_lengths == (query.shape[2], key.shape[2]) and enable_gqa and return_aux.lse
    rows, keys = (torch.arange(size, device=query.device) for size in block_mask.seq_lengths)
    partial = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    full = listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    at = rows[:, None] // block_mask.BLOCK_SIZE[0], keys // block_mask.BLOCK_SIZE[1]
    visible = full[at] | (partial[at] & block_mask.mask_mod(None, None, rows[:, None], keys))
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1).float() for part in (key, value))
    scores = query.float() @ key.mT * scale
    scores = (score_mod(scores) if score_mod else scores).masked_fill(~visible, -1e30)
    output = (scores.softmax(-1) * visible) @ value
    return output.to(query.dtype), SimpleNamespace(lse=scores.logsumexp(-1))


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


def stand_in_for_fla(monkeypatch):
    monkeypatch.setattr(scans, "_fla", fla)
