"""Drawing the next token of each sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agentrl.engines.protocol import Token
from agentrl.engines.sequence import Decoding
from agentrl.models.logprobs import log_distribution
from agentrl.sampling import Sampling


def sample(logits: Tensor, rows: dict[Decoding, int], banned_ids: Sequence[int], version: int) -> list[Token]:
    """Each sequence draws from its own seeded stream, so its reply ignores who shares the batch."""
    samplings = [sequence.request.sampling for sequence in rows]
    # Sequences at the same node with the same settings read one distribution.
    settings = [(row, s.temperature, s.top_k, s.top_p) for row, s in zip(rows.values(), samplings, strict=True)]
    distinct = dict(zip(settings, samplings, strict=True))
    places = {setting: place for place, setting in enumerate(distinct)}
    temperatures = logits.new_tensor([s.logprob_temperature for s in distinct.values()], dtype=torch.float32)
    logprobs = log_distribution(logits[[setting[0] for setting in distinct]], temperatures, banned_ids)
    weights = logprobs.exp()
    for probabilities, sampling in zip(weights, distinct.values(), strict=True):
        if not sampling.is_trainable:
            _truncate(probabilities, sampling)

    # Two levels, so that only one block per sequence needs a running sum.
    block = 256
    weights = torch.nn.functional.pad(weights, (0, -weights.shape[1] % block)).unflatten(1, (-1, block))
    place = torch.tensor([places[setting] for setting in settings], device=logits.device)
    draws = logits.new_tensor([[s.random.random(), s.random.random()] for s in rows], dtype=torch.float64)
    blocks = _draw(weights.sum(2)[place], draws[:, :1])
    ids = (blocks * block + _draw(weights[place, blocks], draws[:, 1:])).clamp_(max=logits.shape[1] - 1)

    tokens = []
    for sequence, row, token, logprob in zip(
        rows, place.tolist(), ids.tolist(), logprobs[place, ids].tolist(), strict=True
    ):
        alternatives: tuple[tuple[int, float], ...] = ()
        if sequence.request.top_logprobs:
            best = logprobs[row].topk(sequence.request.top_logprobs)
            alternatives = tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True))
        tokens.append(Token(token, logprob, version, alternatives))
    return tokens


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    totals = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(totals, uniform * totals[:, -1:], right=True)[:, 0].clamp_(max=weights.shape[1] - 1)


def _truncate(probabilities: Tensor, sampling: Sampling) -> None:
    count = 1 if sampling.temperature == 0 else sampling.top_k or len(probabilities)
    best, ids = probabilities.topk(min(count, len(probabilities)))
    best[best.cumsum(0) - best >= sampling.top_p * best.sum()] = 0
    probabilities.zero_()[ids] = best
