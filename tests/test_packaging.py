"""Installs into new environments outside the checkout. The git install takes the last commit, and the rest the tree."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import urllib.request
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
USUAL = ["--constraint", ROOT / "constraints.txt"]
PYTEST = ["pytest", "pytest-asyncio", "pytest-timeout", "hypothesis", "jsonschema", "psutil"]
CORE_TESTS = [
    "tests/commands/test_commands.py",
    "tests/commands/test_images.py",
    "tests/store/test_episodes.py",
    "tests/tasks/test_layouts.py",
    "tests/tools/test_definition.py",
    "tests/test_calling.py",
]
EXTRA_TESTS = [
    "tests/commands/test_endpoint.py",
    "tests/commands/test_sinks.py",
    "tests/rewards/test_builtin.py",
    "tests/tasks/test_files.py",
    "tests/trainers/test_torch_backend.py",
    "tests/test_examples.py",
    "tests/test_notebooks.py",
    "tests/test_cluster.py",
]


class Environment:
    def __init__(self, prefix):
        self.bin, self.cwd = prefix / "bin", prefix.parent
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.options = {"env": inherited | {"PATH": f"{self.bin}:{os.environ['PATH']}"}, "cwd": self.cwd, "text": True}

    def run(self, program, *arguments, status=0):
        done = subprocess.run([self.bin / program, *arguments], capture_output=True, check=False, **self.options)
        assert done.returncode == status, (done.stdout + done.stderr)[-8000:]
        return done.stdout + done.stderr

    def install(self, *arguments):
        self.run("pip", "install", "--no-compile", *arguments)

    def train_and_view(self):
        small = ["--steps", "1", "--groups-per-step", "1", "--group-size", "4", "--eval-tasks", "held-out.csv"]
        (self.cwd / "held-out.csv").write_text("prompt,answer\nWhat is 2 + 2?,4\n")
        assert "step 1/1  reward" in self.run("agentrl", "train", "calculator", "--out", "run", *small)
        command = [self.bin / "agentrl", "view", "run", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, **self.options) as viewer:
            try:
                url = re.search(r"http://[\d.:]+", viewer.stdout.readline())[0]
                fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
                page = fetch(url, timeout=60).read().decode()
                assets = re.findall(r'(?:href|src)="/?([^"]+\.(?:css|js))"', page)
                assert "<svg" in page and assets and all(fetch(f"{url}/{asset}").read() for asset in assets)
            finally:
                viewer.terminate()

    def test(self, arguments):
        """On a copy of the tests, so that they import the installed package and not the checkout."""
        for name in ("tests", "examples"):
            shutil.copytree(ROOT / name, self.cwd / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", self.cwd)
        print(self.run("pytest", "-q", "--tb=short", *arguments))


@pytest.fixture
def prefix(tmp_path):
    yield tmp_path / "environment"
    shutil.rmtree(tmp_path / "environment", ignore_errors=True)  # gigabytes


@pytest.fixture
def venv(prefix):
    subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
    return Environment(prefix)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def lowest(requirements):
    outside = [requirement for requirement in requirements if not requirement.startswith("agentrl[")]
    assert all(">=" in requirement for requirement in outside)
    return [requirement.split(",")[0].replace(">=", "==") for requirement in outside]


def test_the_wheel_holds_the_whole_package_and_the_readme(wheel):
    files = [path for path in (ROOT / "agentrl").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        metadata = archive.read(f"agentrl-{PROJECT['version']}.dist-info/METADATA").decode()
    assert names == {str(path.relative_to(ROOT)) for path in files} and "agentrl/py.typed" in names
    assert "\n# agentrl\n" in metadata and "Requires-Dist: agentrl" not in metadata


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_views_and_says_how_to_add_an_extra(source, venv, wheel):
    venv.install(*USUAL, wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    venv.train_and_view()
    serve = ["agentrl", "serve", "--model", "./absent", "--out", "served", "--port", "0"]
    venv.run(*shlex.split(venv.run(*serve, status=1).partition("run: ")[2]))
    assert "cannot load the model" in venv.run(*serve, status=1)


def test_the_lower_bounds_of_the_core(venv, wheel):
    venv.install(wheel, *lowest(PROJECT["dependencies"]), *PYTEST)
    venv.train_and_view()
    # With this transformers SmolVLM is refused, and its schemas, which one test compares with ours, lack enums.
    venv.test([*CORE_TESTS, "-k", "not test_images.py and not schema_equals_that_of_transformers"])
    # Each torchvision needs its own torch, so the oldest belongs here and not with the other extras.
    venv.install(*lowest(PROJECT["optional-dependencies"]["vision"]))
    venv.run("pytest", "-q", "--tb=short", "tests/commands/test_images.py")


def test_the_lower_bounds_of_the_extras(venv, wheel):
    """Beside the newest core that they allow. `make test-vllm` runs the oldest vLLM."""
    elsewhere = ("test", "vllm", "vision")
    extras = {name: needs for name, needs in PROJECT["optional-dependencies"].items() if name not in elsewhere}
    pins = [pin for needs in extras.values() for pin in lowest(needs)]
    torch = re.search(r"torch==\S+", (ROOT / "constraints.txt").read_text())[0]
    venv.install(torch, wheel, *pins, *PYTEST, "anthropic", "nbclient", "openenv==0.4.1", "trl==1.21.0")
    venv.test(EXTRA_TESTS)


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_other_pythons(version, prefix, wheel):
    """With conda-forge's newest PyTorch for CPUs, and the newest of everything else."""
    packages = [f"python={version}", "pip", "pytorch=*=cpu*"]
    subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
    environment = Environment(prefix)
    environment.install(wheel, *PYTEST)
    environment.train_and_view()
    environment.test(CORE_TESTS)
