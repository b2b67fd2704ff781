"""What a CPU can check of the GPU's paths with torch's own code. tests/test_gpu*.py check the rest on a stand-in."""

import asyncio
import shutil
from contextlib import ExitStack
from functools import cache, partial

import pytest
import torch

from agentrl.engines.embedded import flex_attention
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.models.process import tuned_for
from tests.architectures import policy_of, stock_model
from tests.engines.test_embedded import assert_exact, request


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="compiling needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_the_compiled_flex_kernel_reads_our_pages(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, dynamic=False))  # the CPU's kernel needs fixed shapes
    monkeypatch.setattr(flex_attention, "compiled", cache(flex_attention.compiled.__wrapped__))
    model = stock_model("gemma2, soft caps")
    engine = EmbeddedEngine(policy_of(model), cache_gb=1)
    pages = engine.decoder.cache
    engine.decoder.passes.store = flex_attention.FlexStore(pages.pages, pages.page_size, engine.policy.device)
    asked = [request([*range(90), *range(90), *range(first, 50)], 3) for first in (0, 1, 40)]
    for each, reply in zip(asked, await asyncio.gather(*map(engine.generate, asked)), strict=True):
        assert_exact(model, each, reply)


def test_cudnns_attention_is_off_only_while_some_run_lasts():
    first, second = (tuned_for(torch.device("cuda")) for _ in range(2))
    with ExitStack() as later:
        with first:
            later.enter_context(second)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
