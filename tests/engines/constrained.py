"""A random model that can spell anything, and the plain way to take logprobs over allowed tokens."""

import copy
from functools import cache

import torch
import transformers

from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.models.allowed import ids_of
from tests.architectures import policy_of
from tests.chat.kit import TEMPLATES, tokenizer_for
from tests.commands import toy


@cache
def byte_tokenizer(template="qwen3"):
    return tokenizer_for(TEMPLATES[template])


@cache
def byte_model(seed=0, template="qwen3"):
    """Its vocabulary is a little larger than its tokenizer's, and no multiple of 8."""
    torch.manual_seed(seed)
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"])
    sizes = toy.SIZES | {"vocab_size": len(byte_tokenizer(template)) // 8 * 8 + 11, "head_dim": 64}
    config = transformers.LlamaConfig(**sizes, **ends, initializer_range=0.2, max_position_embeddings=2048)
    return transformers.LlamaForCausalLM(config).eval()


def engine_of(model):
    return EmbeddedEngine(policy_of(copy.deepcopy(model)))


def save_byte_model(folder, template="qwen3"):
    byte_tokenizer(template).save_pretrained(folder)
    byte_model(0, template).save_pretrained(folder)
    return str(folder)


def naive_logprobs_over_allowed(model, prompt, tokens, temperature):
    logits = model(torch.tensor([[*prompt, *(token.id for token in tokens)]])).logits[0, len(prompt) - 1 : -1]
    logprobs = []
    for row, token in zip(logits / temperature, tokens, strict=True):
        kept = ids_of(token.allowed).tolist() if token.allowed else list(range(len(row)))
        logprobs.append(row[kept].log_softmax(0)[kept.index(token.id)])
    return torch.stack(logprobs)
