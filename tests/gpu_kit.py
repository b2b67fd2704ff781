"""What the GPU tests share. Each runs twice: on the stand-in in `make test`, and on a real GPU in `make test-gpu`."""

import copy
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as tf

import agentrl
from agentrl.engines.grammar import Grammar, Vocabulary
from agentrl.models.policy import Policy
from agentrl.models.process import tuned_for
from agentrl.settings import Settings
from agentrl.trainers.backend import Batch, Needs
from agentrl.trainers.torch.backend import TorchBackend
from tests.architectures import DELTA, EXPERTS, MAMBA, ROWS, SIZES, TOKENS, WINDOWED
from tests.standin import standin_cuda
from tests.standin.state import SYNC_MESSAGE

HEADS = {"head_dim": 16}
"""The narrowest that FlexAttention takes. With one shape of head, few kernels need compiling."""
MODELS = {
    "dense": lambda n: tf.Qwen3Config(**_sizes(n), **HEADS),
    "hybrid": lambda n: tf.Qwen3_5TextConfig(**_sizes(n), **_layers(DELTA, n)),
    "mixture": lambda n: tf.Qwen3MoeConfig(**_sizes(n), **HEADS, **EXPERTS),
    "soft caps": lambda n: tf.Gemma2Config(**_sizes(n), **_layers(WINDOWED, n), attn_logit_softcapping=1.0),
    "sinks": lambda n: tf.GptOssConfig(**_sizes(n), **_layers(WINDOWED, n), num_local_experts=2, num_experts_per_tok=2),
    "no tree": lambda n: ROWS["bloom, alibi"](),
}
MORE_MODELS = {
    "convolutions": lambda n: tf.Lfm2Config(**_sizes(n), **HEADS, layer_types=["conv", "full_attention"]),
    "mamba": lambda n: tf.FalconH1Config(**_sizes(n), **HEADS, **MAMBA, mamba_d_ssm=64),
    "all sliding": lambda n: tf.MistralConfig(**_sizes(n), **HEADS, sliding_window=5),
    "learned positions": lambda n: tf.GPT2Config(**TOKENS, n_embd=32, n_layer=n, n_head=2),
}
"""Sweeps over these are slow tests."""
KINDS = ["dense", "hybrid", "mixture"]


def _sizes(layers):
    return SIZES | {"num_hidden_layers": layers}


def _layers(two, layers):
    return two | HEADS | {"layer_types": two["layer_types"] * (layers // 2)}


@pytest.fixture(scope="module", autouse=True, params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    if request.param == "real" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with (
        standin_cuda() if request.param == "stand-in" else nullcontext(),
        tuned_for(torch.device("cuda")),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield torch.device("cuda", 0)


def host_model(name, layers=2, seed=0):
    torch.manual_seed(seed)
    config = (MODELS | MORE_MODELS)[name](layers)
    return tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def gpu_policy(model, dtype=None):
    policy = Policy.adopt(copy.deepcopy(model).cuda())
    return policy.copy(dtype) if dtype else policy


def gpu_backend(model, **settings):
    return TorchBackend.of(gpu_policy(model), Settings(learning_rate=1e-2, **settings), Needs())


def imitate(backend, segments):
    """One update towards the segments' sampled tokens."""
    count = sum(sum(segment.mask) for segment in segments)
    batch = Batch(segments=segments, columns={"scale": torch.ones(count)}, weights=torch.full([count], 1 / count))
    return backend.update(
        batch, lambda logprobs, columns: (-logprobs * columns["scale"], {"entropy": columns["entropy"]})
    )


@cache
def letters_grammar():
    """Eight of the letters a to e, which are the tokens 1 to 5."""
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(["<end>", *"abcdefgh"])}, []))
    letters.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>")
    return Grammar(lark="start: /[a-e]{8}/ <[0]>", vocabulary=Vocabulary(tokenizer))


@contextmanager
def host_syncs():
    """Counts the times that any thread waits for the device, by the line of agentrl that led to each."""
    lines = Counter()
    package = str(Path(agentrl.__file__).parent)

    def note(message, *_):
        if SYNC_MESSAGE in str(message):
            ours = [frame for frame in traceback.extract_stack() if frame.filename.startswith(package)]
            lines[f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else "elsewhere"] += 1

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lines
        finally:
            torch.cuda.set_sync_debug_mode("default")
