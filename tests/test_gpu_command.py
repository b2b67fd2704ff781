"""`python -m benchmarks.gpu`, which checks a GPU."""

import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import gpu, gpu_update, gpu_wheels
from tests.architectures import segment
from tests.standin import standin_cuda

SMALL = gpu_update.TINY | {"vocab_size": 50}


def test_the_flops_are_those_that_torch_counts():
    config = gpu_update.config_of("Qwen3-0.6B", SMALL)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(40)[None], logits_to_keep=10).logits.sum().backward()
    flops = gpu_update.Flops.of(model)
    row = segment(range(40), [0] * 30 + [1] * 10)
    masked = flops.per_pair * 40 * 41 // 2  # eager attention computes these too
    assert flops.of_rows([row]) + masked == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert flops.of_tree([row, row]) == flops.of_rows([row]) + 10 * flops.per_sampled_token


def test_it_says_when_trl_is_missing_or_out_of_memory(monkeypatch):
    config = gpu_update.config_of("Qwen3-0.6B", SMALL)
    monkeypatch.setitem(sys.modules, "trl.trainer.utils", None)
    assert "missing" in gpu_update.compare_with_trl(config, [], 1)
    monkeypatch.setitem(sys.modules, "trl.trainer.utils", Mock())
    monkeypatch.setattr(gpu_update, "free_memory", Mock())
    full = torch.OutOfMemoryError()
    monkeypatch.setattr(gpu_update, "trl_seconds", Mock(side_effect=[full, (6.0, 3), full, full]))
    with standin_cuda():
        assert "recomputing activations): 3.0 times" in gpu_update.compare_with_trl(config, [], 2)
        assert "out of memory" in gpu_update.compare_with_trl(config, [], 2)


def test_a_part_that_runs_out_of_time_is_stopped_and_fails(capsys):
    job = gpu.Job("sleeping", ["-c", "import time; time.sleep(600)"], {})
    assert not job.succeeds_by(time.monotonic() + 0.1)
    assert "out of time" in capsys.readouterr().out


def test_it_runs_every_file_of_gpu_tests():
    files = {path for path in gpu.ROOT.glob("tests/**/test_*.py") if "\nfrom tests.gpu_kit " in path.read_text()}
    assert files == {gpu.ROOT / name for name in gpu.TESTS}


def test_the_wheels_cover_what_our_dependencies_need_and_leave_out_the_large_ones():
    names = set(gpu_wheels.missing_packages("3.12"))
    assert {"pydantic-core", "llguidance", "dill"} <= names and not {"torch", "pyarrow", "ray"} & names


@pytest.mark.slow
def test_a_rehearsal_prints_every_figure():
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--only", "timings", "--models", "Qwen3.5-0.8B"]
    printed = subprocess.check_output(command, cwd=gpu.ROOT, text=True)
    assert all(words in printed for words in ("of peak", "the plan says", "times agentrl's", "1 of 1 parts"))
