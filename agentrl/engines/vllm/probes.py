"""What is checked on connecting. A server that fails here would otherwise spoil training without an error."""

import asyncio
import logging
import math
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, NamedTuple

from agentrl.engines.protocol import Request, Token
from agentrl.engines.vllm.client import Client, Refused
from agentrl.engines.vllm.experts import NO_EXPERTS
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.served_weights import REPLACED
from agentrl.engines.vllm.token_api import GENERATE, read_tokens, request_body
from agentrl.errors import ConfigError, EngineError
from agentrl.sampling import Sampling

logger = logging.getLogger(__name__)

PROBE_SECONDS = 120
PROBED_LOGPROBS = 8
"""More than top-k, which keeps tokens that tie."""


class CheckedServer(NamedTuple):
    model: ModelFacts
    """As this server has it: it may not report experts."""
    name: str
    label: str | None


async def check_server(client: Client, model: ModelFacts, transfer: str | None) -> CheckedServer:
    """Make every check. `transfer` is how weights will come, if the run trains."""
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            name = await served_name(client, model)
            label = await weights_label(client)
            if transfer and label is None:
                raise ConfigError(f"vLLM at {client.url} takes no weights: start it with VLLM_SERVER_DEV_MODE=1")
            if (label or "").startswith(REPLACED) and transfer in (None, "lora"):
                raise ConfigError(f"vLLM at {client.url} holds the weights of a training run: restart it")
            if transfer:
                await client.post("/resume")  # a run that was killed may have left it paused
            await check_tokenizer(client, model, name)
            await check_logprobs(client, model, name)
            if model.reports_experts and not await reports_experts(client, model, name):
                logger.warning(NO_EXPERTS, client.url)
                model = replace(model, reports_experts=False)
    except TimeoutError as error:
        raise ConfigError(f"vLLM at {client.url} generated nothing within {PROBE_SECONDS} s") from error
    except EngineError as error:
        raise ConfigError(str(error)) from error
    return CheckedServer(model, name, label)


async def served_name(client: Client, model: ModelFacts) -> str:
    listing = await _or_advise(client.get("/v1/models"), {401: "set AGENTRL_VLLM_KEY to its API key"})
    if not isinstance(listing, dict) or not isinstance(listing.get("data"), list):
        raise ConfigError(f"{client.url} is not a vLLM server: it lists no models")
    cards = [card for card in listing["data"] if not card.get("parent")]
    card = next(filter(model.is_served_as, cards), None)
    if card is None:
        raise ConfigError(
            f"vLLM at {client.url} serves {[card.get('id') for card in cards]}, not {model.name}. "
            "If that is the same model, start it with --served-model-name"
        )
    limit = card.get("max_model_len")
    if limit and model.context and limit < model.context:
        raise ConfigError(
            f"vLLM at {client.url} takes {limit} tokens, and episodes may have {model.context}: "
            f"pass --max-tokens {limit}, or raise its --max-model-len"
        )
    return card["id"]


async def check_tokenizer(client: Client, model: ModelFacts, name: str) -> None:
    """Check that the server decodes ids as we do. Spaces are ignored, since releases clean them up differently."""
    ids, text = model.spelling
    reply = await _or_advise(client.post("/detokenize", {"model": name, "tokens": ids}), {400: "is it the same model?"})
    if "".join(reply["prompt"].split()) != "".join(text.split()):
        raise ConfigError(f"vLLM at {client.url} reads token ids differently: it has another tokenizer")


async def check_logprobs(client: Client, model: ModelFacts, name: str) -> None:
    """Check that the server reports logprobs after temperature and top-k, which is a server-wide mode.

    If so, the tokens that top-k leaves have all the probability, and twice the temperature halves their distance.
    """
    advice = {404: "start it with --enable-scale-out; it must be vLLM 0.32 or newer"}
    tops = []
    for temperature in (1.0, 2.0):
        token = await _or_advise(first_token(client, model, name, temperature), advice)
        tops.append([logprob for _, logprob in token.alternatives])
    normalised = all(len(top) > 1 and top[0] <= 0 and abs(sum(map(math.exp, top)) - 1) < 0.01 for top in tops)
    if not normalised or not math.isclose(*(t * (top[0] - top[1]) for t, top in enumerate(tops, 1)), abs_tol=0.5):
        raise ConfigError(
            f"vLLM at {client.url} does not report the logprobs that it samples from: "
            "start it with --logprobs-mode processed_logprobs"
        )


async def reports_experts(client: Client, model: ModelFacts, name: str) -> bool:
    reply = await client.post(GENERATE, probe_body(model, name, 1.0))
    return bool(reply["choices"][0].get("routed_experts"))


async def generates(client: Client, model: ModelFacts, name: str) -> bool:
    """Whether the server lives. /health can say 200 when its engine is dead."""
    try:
        await asyncio.wait_for(first_token(client, model, name), PROBE_SECONDS)
    except (EngineError, TimeoutError):
        return False
    return True


async def first_token(client: Client, model: ModelFacts, name: str, temperature: float = 1.0) -> Token:
    reply = await client.post(GENERATE, probe_body(model, name, temperature))
    return read_tokens(reply["choices"][0], PROBED_LOGPROBS, 0)[0]


def probe_prompt(model: ModelFacts) -> list[int]:
    return [i for i in model.spelling[0][1:5] if i not in model.banned_ids]


def probe_body(model: ModelFacts, name: str, temperature: float) -> dict[str, Any]:
    sampling = Sampling(temperature=temperature, top_k=2, max_new_tokens=1, seed=0)
    request = Request(prompt=probe_prompt(model), sampling=sampling, top_logprobs=PROBED_LOGPROBS)
    return request_body(request, model, name) | {"stream": False}


async def weights_label(client: Client) -> str | None:
    """What the server calls the weights that it holds, or None if its control routes are off."""
    try:
        return (await client.get("/weight_info"))["weight_version"]
    except Refused as error:
        if error.status == 404:
            return None
        raise


async def _or_advise(call: Awaitable[Any], advice: dict[int, str]) -> Any:
    try:
        return await call
    except Refused as error:
        raise ConfigError("; ".join(filter(None, [str(error), advice.get(error.status)]))) from error
