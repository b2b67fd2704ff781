import gc

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

pytest.register_assert_rewrite("tests.engines.contract", "tests.vllm.recording")
pytest_plugins = ["tests.ray_fixture"]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the imported libraries and the collected tests: a pass over them is slow."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    """Retries after an outage wait milliseconds, not seconds."""
    monkeypatch.setattr("agentrl.outages.FIRST_PAUSE", 0.005)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small random Llama with SmolLM2's tokenizer."""
    folder = tmp_path_factory.mktemp("tiny-model")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=4096,
        initializer_range=0.2,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
