"""Drawing the next token of each sequence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.protocol import Token
from agentrl.models.allowed import from_ids
from agentrl.models.hardware import upload
from agentrl.models.logprobs import log_distribution, probabilities

LIKELIEST = 256
"""`top_p` seldom keeps more tokens than this, so the others are seldom sorted."""
BLOCK = 256


class _Distribution(NamedTuple):
    """Sequences at the same node with the same settings read one distribution."""

    row: int
    temperature: float
    top_k: int
    top_p: float
    allowed: bytes
    """What the grammar leaves. `top_k` and then `top_p` choose among those."""

    @classmethod
    def of(cls, sequence: Decoding, row: int) -> "_Distribution":
        sampling = sequence.request.sampling
        allowed = sequence.matcher.allowed() if sequence.matcher else b""
        if sampling.is_truncated:
            return cls(row, sampling.temperature, sampling.top_k, sampling.top_p, allowed)
        return cls(row, sampling.temperature, 0, 1.0, allowed)


def sample(logits: Tensor, rows: dict[Decoding, int], banned_ids: Sequence[int], version: int) -> list[Token]:
    """Each sequence draws from its own seeded stream, so its reply ignores who shares the batch."""
    wanted = {sequence: _Distribution.of(sequence, row) for sequence, row in rows.items()}
    whole = {sequence: each for sequence, each in wanted.items() if not sequence.request.sampling.is_truncated}
    truncated = {sequence: each for sequence, each in wanted.items() if sequence not in whole}
    tokens: dict[Decoding, Token] = {}
    for draw, part in ((_draw_whole, whole), (_draw_truncated, truncated)):
        if part:
            places = {distribution: place for place, distribution in enumerate(dict.fromkeys(part.values()))}
            logprobs = _logprobs(logits, list(places), banned_ids)
            tokens |= draw(logprobs, part, places, version)
    return [tokens[sequence] for sequence in rows]


def _logprobs(logits: Tensor, distributions: list[_Distribution], banned_ids: Sequence[int]) -> Tensor:
    temperatures = upload([each.temperature or 1.0 for each in distributions], logits.device, torch.float32)
    if (read := [each.row for each in distributions]) != list(range(len(logits))):
        logits = logits.index_select(0, upload(read, logits.device))
    return log_distribution(logits, temperatures, banned_ids, [each.allowed for each in distributions])


def _draw_whole(
    logprobs: Tensor, wanted: dict[Decoding, _Distribution], places: dict[_Distribution, int], version: int
) -> dict[Decoding, Token]:
    device = logprobs.device
    place = upload([places[distribution] for distribution in wanted.values()], device)
    draws = upload([[s.random.random(), s.random.random()] for s in wanted], device, torch.float64)

    # Two levels, so that only one block per sequence needs a running sum.
    weights = probabilities(logprobs)
    if missing := -weights.shape[1] % BLOCK:
        weights = torch.nn.functional.pad(weights, (0, missing))
    weights = weights.unflatten(1, (-1, BLOCK))
    blocks = _draw(weights.sum(2)[place], draws[:, :1])
    ids = (blocks * BLOCK + _draw(weights[place, blocks], draws[:, 1:])).clamp_(max=logprobs.shape[1] - 1)
    if any(greedy := [distribution.temperature == 0 for distribution in wanted.values()]):
        ids = torch.where(upload(greedy, device), logprobs.argmax(1)[place], ids)

    tokens = {}
    drawn = torch.stack([ids.double(), logprobs[place, ids].double()], 1).tolist()  # the step's one read from a GPU
    most = max(sequence.request.top_logprobs for sequence in wanted)
    best = _likeliest(logprobs, most) if most else None
    for (sequence, distribution), (token, logprob) in zip(wanted.items(), drawn, strict=True):
        alternatives: tuple[tuple[int, float], ...] = ()
        if best is not None:
            pairs = best[places[distribution], :, : sequence.request.top_logprobs].T.tolist()
            alternatives = tuple((int(other), value) for other, value in pairs if value > -math.inf)
        tokens[sequence] = Token(int(token), logprob, version, alternatives, distribution.allowed)
    return tokens


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    totals = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(totals, uniform * totals[:, -1:], right=True)[:, 0].clamp_(max=weights.shape[1] - 1)


def _draw_truncated(
    logprobs: Tensor, wanted: dict[Decoding, _Distribution], places: dict[_Distribution, int], version: int
) -> dict[Decoding, Token]:
    """The kept tokens have to reach the host in any case, to be recorded. So the draw is made there."""
    heads = _likeliest(logprobs, LIKELIEST)
    kept = {}
    for distribution, place in places.items():
        head = heads[place]
        if not _holds_all_kept(head, distribution):
            head = _likeliest(logprobs[place, None], distribution.top_k or logprobs.shape[1])[0]
        ids, shares = _kept(head, distribution)
        kept[distribution] = ids, shares, from_ids(ids)

    tokens = {}
    for sequence, distribution in wanted.items():
        ids, shares, allowed = kept[distribution]
        at = min(int(shares.cumsum().searchsorted(sequence.random.random(), "right")), len(ids) - 1)
        best = slice(sequence.request.top_logprobs)
        alternatives = tuple(zip(ids[best].tolist(), np.log(shares[best]).tolist(), strict=True))
        tokens[sequence] = Token(int(ids[at]), math.log(shares[at]), version, alternatives, allowed)
    return tokens


def _likeliest(logprobs: Tensor, count: int) -> np.ndarray:
    """For each row, the ids of its likeliest tokens and their logprobs, best first."""
    best = logprobs.topk(min(count, logprobs.shape[1]))
    return torch.stack([best.indices.double(), best.values.double()], 1).cpu().numpy()


def _holds_all_kept(head: np.ndarray, distribution: _Distribution) -> bool:
    return distribution.top_k <= LIKELIEST if distribution.top_k else np.exp(head[1]).sum() >= distribution.top_p


def _kept(head: np.ndarray, distribution: _Distribution) -> tuple[np.ndarray, np.ndarray]:
    """The ids that `top_k` and `top_p` keep, and their shares of what is left."""
    ids, logprobs = head[:, : distribution.top_k or None]
    weights = np.exp(logprobs)
    total = weights.sum() if distribution.top_k else 1.0
    is_kept = (weights.cumsum() - weights < distribution.top_p * total) & (weights > 0)
    count = max(1, np.count_nonzero(is_kept))  # Logits that are not finite keep none, and give a logprob that says so.
    return ids[:count].astype(np.int64), weights[:count] / weights[:count].sum()
