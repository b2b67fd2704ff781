"""A request and its tokens, as vLLM's token route spells them."""

from typing import Any

from agentrl.engines.protocol import Request, Token
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.errors import EngineError

GENERATE = "/inference/v1/generate"
BAN = -1e9
"""A logit bias. It comes before the softmax, so logprobs are those of the trainer, which leaves these ids out."""
NOT_FINITE = -9999
"""What vLLM reports in place of NaN or minus infinity."""


def request_body(request: Request, model: ModelFacts, served_name: str) -> dict[str, Any]:
    """Every setting is sent, since a server fills what is left out from the checkpoint's generation config."""
    sampling = request.sampling
    body = {
        "model": served_name,
        "token_ids": list(request.prompt),
        "stream": True,
        "sampling_params": {
            "n": 1,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "seed": None if sampling.seed is None else sampling.seed % 2**63,
            "min_tokens": 0,
            "max_tokens": sampling.max_new_tokens,
            "ignore_eos": True,
            "stop_token_ids": sorted(i for i in request.stop_ids | model.end_ids if i < model.vocabulary),
            "logit_bias": dict.fromkeys(map(str, model.banned_ids), BAN) or None,
            # The sampled token takes one of the places, however unlikely it was.
            "logprobs": request.top_logprobs and request.top_logprobs + 1,
            "detokenize": False,
        },
    }
    return body | _images(request, model) if request.images else body


def _images(request: Request, model: ModelFacts) -> dict[str, Any]:
    """The server expands each placeholder itself, and sends the ids back so that they can be compared with ours."""
    from agentrl.images import plain_data_url

    if model.image_id is None or not all(placed.image.url for placed in request.images):
        raise EngineError("vLLM needs a model that takes images, and each image's data URL")
    ids: list[int | None] = list(request.prompt)
    for placed in reversed(request.images):
        ids[placed.start : placed.end] = [model.image_id]
    parts = [{"type": "image_url", "url": plain_data_url(placed.image.url)} for placed in request.images]
    return {"token_ids": ids, "content_parts": parts, "return_token_ids": True}


def read_tokens(choice: dict[str, Any], alternatives: int, version: int) -> list[Token]:
    entries = (choice.get("logprobs") or {}).get("content") or []
    if [entry.get("token_id") for entry in entries] != (choice.get("token_ids") or []):
        raise EngineError("vLLM did not report one logprob for each token")
    tokens = []
    for entry in entries:
        if entry["logprob"] is None or not entry["logprob"] > NOT_FINITE:
            raise EngineError("the model's logits are not finite")
        others = _likeliest(entry["top_logprobs"], alternatives) if alternatives else ()
        tokens.append(Token(entry["token_id"], entry["logprob"], version, others))
    return tokens


def _likeliest(entries: list[dict[str, Any]], count: int) -> tuple[tuple[int, float], ...]:
    best = sorted(entries, key=lambda each: -each["logprob"])[:count]
    return tuple((each["token_id"], each["logprob"]) for each in best)
