"""Gather what `python -m benchmarks.gpu` needs on a GPU machine that has no network.

python -m benchmarks.gpu_wheels [--python 3.12]

Run it where pip works, in the environment that `make test` builds. The wheels have the versions installed there.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / ".gpu-wheels"
FOR_THE_COMMAND = ["pytest-asyncio", "trl"]
NOT_INSTALLED_HERE = ["fla-core"]
"""flash-linear-attention's kernels. They need only what the machine has."""
ON_THE_MACHINE = """
accelerate aiohttp anyio attrs click cloudpickle einops filelock fsspec h11 httpx huggingface-hub jinja2 lazy-loader
markupsafe numpy packaging pandas peft pillow psutil pyarrow pytest pytest-timeout pytest-xdist pyyaml regex requests
rich safetensors tokenizers torch tqdm transformers triton xxhash zipp
"""
"""A usual PyTorch image has these, and whatever they need."""
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)] + ["manylinux2014_x86_64"]


def missing_packages(python: str) -> list[str]:
    """agentrl's dependencies and the command's, with all of theirs, less those on the machine."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    machine = {"extra": "", "python_version": python, "python_full_version": f"{python}.0"}
    waiting = [*project["dependencies"], *FOR_THE_COMMAND]
    found: set[str] = set()
    while waiting:
        requirement = Requirement(waiting.pop())
        name = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate(machine)
        if applies and name not in found and name not in ON_THE_MACHINE.split():
            found.add(name)
            waiting += requires(name) or []
    return sorted(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", default="3.12", help="the version on the GPU machine")
    python = parser.parse_args().python
    pins = [f"{name}=={version(name)}" for name in missing_packages(python)]
    target = ["--python-version", python, *(f"--platform={each}" for each in PLATFORMS)]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", *target]
    with tempfile.TemporaryDirectory() as fresh:
        subprocess.run([*download, "--dest", fresh, *pins, *NOT_INSTALLED_HERE], check=True)
        shutil.rmtree(FOLDER, ignore_errors=True)  # two versions of a package would be unpacked over each other
        shutil.copytree(fresh, FOLDER)
    sizes = [wheel.stat().st_size for wheel in FOLDER.iterdir()]
    print(f"{len(sizes)} wheels, {sum(sizes) / 1e6:.1f} MB. Copy the checkout with {FOLDER.name}, and there run:")
    print(f"python -m benchmarks.gpu --wheels {FOLDER.name}")


if __name__ == "__main__":
    main()
