"""Check a GPU in under ten minutes: run the GPU tests, and then time the update on `long` beside TRL.

python -m benchmarks.gpu                         in an environment that has agentrl's dependencies
python -m benchmarks.gpu --wheels .gpu-wheels    on a bare PyTorch image; benchmarks/gpu_wheels.py gathers these
python -m benchmarks.gpu --rehearse              without a GPU: tiny models on the stand-in, whose figures mean nothing

The models are random, and nothing is downloaded or installed. This file imports only the standard library.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODELS = ["Qwen3-0.6B", "Qwen3-4B", "Qwen3.5-0.8B", "Qwen3.5-4B"]
TESTS = ["tests/test_standin.py", "tests/test_gpu.py", "tests/test_gpu_graphs.py", "tests/test_gpu_syncs.py"]
TESTS_SHARE = 0.4
"""Of the time, if there is timing to do after them."""
MOST_TEST_PROCESSES = 8
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
HAS_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"


class Job:
    """A Python process, with those that it starts."""

    def __init__(self, name: str, arguments: list[str], variables: dict[str, str]) -> None:
        self.name = name
        command = [sys.executable, *arguments]
        self._process = subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, start_new_session=True)

    def succeeds_by(self, deadline: float) -> bool:
        try:
            status = self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            print(f"{self.name}: stopped, out of time. Raise --minutes, or run again now that kernels are cached")
            return False
        finally:
            self.close()
        if status:
            print(f"{self.name}: FAILED with status {status}")
        return not status

    def close(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def unpack(wheels: Path, folder: Path) -> None:
    found = sorted(wheels.glob("*.whl"))
    if not found:
        sys.exit(f"there are no wheels in {wheels}: `python -m benchmarks.gpu_wheels` gathers them")
    for wheel in found:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)


def run(options: argparse.Namespace, variables: dict[str, str], cleanup: ExitStack) -> bool:
    """Returns whether all went well."""
    start = time.monotonic()
    seconds = 60 * options.minutes
    models = [] if options.only == "tests" else options.models
    update = ["-m", "benchmarks.gpu_update", f"--peak-tflops={options.peak_tflops}", *["--rehearse"] * options.rehearse]

    def started(name: str, arguments: list[str], **more: str) -> Job:
        job = Job(name, arguments, variables | more)
        cleanup.callback(job.close)
        return job

    if not options.rehearse and not started("looking for a GPU", ["-c", HAS_GPU]).succeeds_by(start + seconds):
        sys.exit("torch finds no CUDA device. --rehearse runs without one")
    # Compiling is most of the work, and needs only the CPU. So the timings' kernels go to the disk's cache during the
    # tests. Tuning is not kept from then, since the GPU is shared.
    untuned = {"FLA_CACHE_RESULTS": "0", "TRITON_CACHE_AUTOTUNING": "0"}
    first = [started(f"compiling for {model}", [*update, model, "--compile-only"], **untuned) for model in models]
    results = []
    deadline = start + seconds * (TESTS_SHARE if models else 1)
    if options.only != "timings":
        processes = min(MOST_TEST_PROCESSES, (os.cpu_count() or 1) // 2)
        spread = ["--numprocesses", str(processes)] if processes > 1 else []
        marks = "not gpu and not slow" if options.rehearse else "gpu and not slow"
        tests = ["-m", "pytest", "-q", "--tb=short", "-m", marks, *spread, *TESTS]
        results.append(started("the GPU tests", tests, OMP_NUM_THREADS="1", **untuned).succeeds_by(deadline))
    for job in first:
        job.succeeds_by(deadline)  # if not, the timing compiles what is left, or fails itself
    for model in models:
        results.append(started(model, [*update, model]).succeeds_by(start + seconds))
    print(f"{sum(results)} of {len(results)} parts succeeded, in {time.monotonic() - start:.0f} s")
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels, to use ahead of what is installed")
    parser.add_argument("--only", choices=["tests", "timings"])
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--minutes", type=float, default=9.5, help="whatever still runs then is stopped")
    parser.add_argument(
        "--peak-tflops", type=float, default=989, help="in bfloat16; an H100 SXM's or H200's by default"
    )
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the jobs are stopped too
    with ExitStack() as cleanup:
        paths = [str(ROOT), os.environ.get("PYTHONPATH", "")]
        if options.wheels:
            paths.insert(1, cleanup.enter_context(tempfile.TemporaryDirectory()))
            unpack(options.wheels, Path(paths[1]))
        sys.exit(not run(options, OFFLINE | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}, cleanup))


if __name__ == "__main__":
    main()
