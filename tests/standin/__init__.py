"""A stand-in for one CUDA device, so that GPU code can be tested without a GPU.

Values stay on the CPU, and each storage is marked with the place that it would have. The stand-in refuses operations
that mix places, reports each wait for the device as `torch.cuda.set_sync_debug_mode` does, and replays CUDA graphs.
It says nothing of real kernels, streams, NCCL or speed.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.standin import distributed, kernels, runtime, tensors
from tests.standin.operations import Operations

REMEMBER_THE_DEVICE = (
    "agentrl.models",
    "agentrl.engines.embedded",
    "transformers.utils.import_utils",
    "transformers.integrations.moe",
)


@contextmanager
def standin_cuda() -> Iterator[None]:
    """Within the block, this thread and every thread pool's jobs see one GPU."""
    _clear_caches()
    try:
        with pytest.MonkeyPatch.context() as patch, Operations():
            for part in (tensors, runtime, kernels, distributed):
                part.install(patch)
            _follow_into_threads(patch)
            yield
    finally:
        _clear_caches()


def _follow_into_threads(patch: pytest.MonkeyPatch) -> None:
    """torch keeps dispatch modes for each thread. A job leaves its thread as it found it."""
    submit = ThreadPoolExecutor.submit

    def watched(job, *arguments, **options):
        with Operations():
            return job(*arguments, **options)

    patch.setattr(ThreadPoolExecutor, "submit", lambda pool, /, *job, **options: submit(pool, watched, *job, **options))


def _clear_caches() -> None:
    """What was found out about the real machine must not hold for the stand-in, or the other way round."""
    for name, module in list(sys.modules.items()):
        if name.startswith(REMEMBER_THE_DEVICE):
            for value in vars(module).values():
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()
