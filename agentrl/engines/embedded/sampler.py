"""Drawing the next token of each sequence."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from agentrl.engines.embedded.decoding import Decoding
from agentrl.engines.protocol import Token
from agentrl.models.logprobs import log_distribution, probabilities
from agentrl.sampling import Sampling


def sample(logits: Tensor, rows: dict[Decoding, int], banned_ids: Sequence[int], version: int) -> list[Token]:
    """Each sequence draws from its own seeded stream, so its reply ignores who shares the batch."""
    samplings = [sequence.request.sampling for sequence in rows]
    # Sequences at the same node with the same settings read one distribution.
    settings = [(row, s.temperature, s.top_k, s.top_p) for row, s in zip(rows.values(), samplings, strict=True)]
    distinct = dict(zip(settings, samplings, strict=True))
    places = {setting: place for place, setting in enumerate(distinct)}
    indices = partial(logits.new_tensor, dtype=torch.long)
    temperatures = logits.new_tensor([s.logprob_temperature for s in distinct.values()], dtype=torch.float32)
    if (read := [row for row, *_ in distinct]) != list(range(len(logits))):
        logits = logits.index_select(0, indices(read))
    logprobs = log_distribution(logits, temperatures, banned_ids)
    weights = probabilities(logprobs)
    for row, sampling in enumerate(distinct.values()):
        if not sampling.is_trainable:
            _truncate(weights[row], sampling)

    # Two levels, so that only one block per sequence needs a running sum.
    block = 256
    if missing := -weights.shape[1] % block:
        weights = torch.nn.functional.pad(weights, (0, missing))
    weights = weights.unflatten(1, (-1, block))
    place = indices([places[setting] for setting in settings])
    draws = logits.new_tensor([[s.random.random(), s.random.random()] for s in rows], dtype=torch.float64)
    blocks = _draw(weights.sum(2)[place], draws[:, :1])
    ids = (blocks * block + _draw(weights[place, blocks], draws[:, 1:])).clamp_(max=logits.shape[1] - 1)

    tokens = []
    drawn = torch.stack([ids.double(), logprobs[place, ids].double()], 1).tolist()  # the step's one read from a GPU
    for sequence, setting, (token, logprob) in zip(rows, settings, drawn, strict=True):
        alternatives: tuple[tuple[int, float], ...] = ()
        if sequence.request.top_logprobs:
            best = logprobs[places[setting]].topk(sequence.request.top_logprobs)
            alternatives = tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True))
        tokens.append(Token(int(token), logprob, version, alternatives))
    return tokens


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    totals = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(totals, uniform * totals[:, -1:], right=True)[:, 0].clamp_(max=weights.shape[1] - 1)


def _truncate(weights: Tensor, sampling: Sampling) -> None:
    count = 1 if sampling.temperature == 0 else sampling.top_k or len(weights)
    best, ids = weights.topk(min(count, len(weights)))
    weights.zero_().scatter_(0, ids, best * (best.cumsum(0) - best < sampling.top_p * best.sum()))
