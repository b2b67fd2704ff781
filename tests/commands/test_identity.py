"""A folder's results are reused for the same weights and code, and for nothing else."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import agentrl
from agentrl import ConfigError, Recipe
from agentrl.commands.inputs import plan
from agentrl.identity import model_fingerprint
from agentrl.identity import run_identity as identity_module
from agentrl.identity.run_identity import identity
from agentrl.runs.changes import changes
from tests.commands.toy import save_model, toy_recipe
from tests.released.recipes import recipe as released_recipe

FILES = {
    "recipe.py": '''
import argparse, dataclasses, enum, functools, logging, os, re, threading, time, uuid
from pathlib import Path

import httpx
import numpy as np

import helper
import library
from agentrl import AgentLoop, Recipe, tool
from agentrl.rewards import Judge, Reward

PENALTY = 0.11
TIMEOUT_PENALTY = -3
ANSWER_KEY = "answer"
WORDS = {"alpha", "beta", "gamma"}
TABLE = {f"row {number}": number * 7 for number in range(2000)}
CONFIG = {"bonus": 0.12, "calls": 0, "steps": 40, "at": time.monotonic()}
ARGS = argparse.Namespace(scale=0.13, out="runs/first")
PATTERN = re.compile("yes|no")
VECTOR = np.array([0.14, 1.0])
JUDGE_KEY = "first secret"
SERVICE = "http://127.0.0.1:1/v1"
CLIENT = httpx.Client(headers={"x": "first"}, trust_env=False)
LOG = Path(__file__).parent / "log.txt"
CACHE = {"warm": 1}
BEGAN, NAME = time.perf_counter(), uuid.uuid4().hex
LABEL = f"run {NAME}"
calls = 0
IS_FIRST = not Path("no marker").exists()
CRASH_AT = -1
GOOD_TOKEN, SECRET = "aye", 1234
OUTCOMES = dict(timeout=-0.32, won=0.33, began=time.monotonic())


@dataclasses.dataclass
class Stamped:
    label: str
    created: float = dataclasses.field(default_factory=time.monotonic)

    def __call__(self, trajectory, task, loaded=time.monotonic()):
        return self.label, self.created, loaded, IS_FIRST, CRASH_AT, GOOD_TOKEN, SECRET, OUTCOMES


def logging_reward():
    stamp = time.time_ns()
    file = f"logs/{stamp}.txt"
    return lambda trajectory, task: file


class Mode(enum.Enum):
    STRICT = 1
    LOOSE = 2


MODE = Mode.STRICT


def by_globals(trajectory, task, floor=0.15, *, seen=[]):
    global calls
    calls += 1  # counted
    CONFIG["calls"] += 1
    CACHE[task[ANSWER_KEY]] = seen.append(1)
    logging.getLogger(__name__).info("%s", (LABEL, BEGAN, LOG, CLIENT, SERVICE, JUDGE_KEY, os.environ))
    httpx.post("http://127.0.0.1:2/score", timeout=31)
    return PENALTY, TIMEOUT_PENALTY, WORDS, TABLE, CONFIG["bonus"], ARGS.scale, PATTERN, VECTOR, MODE


def make(weight):
    return lambda trajectory, task: weight * (task in {"x", "y", "z"})


class Base:
    def __call__(self, trajectory, task):
        return 0.16


class Scorer(Base):
    def __init__(self, scale, api_key, history):
        self._scale, self.api_key = scale, api_key
        self.lock, self.history = threading.Lock(), history

    def __call__(self, trajectory, task):
        self.history.append(self.api_key)
        result = {}
        result["_scale"] = self._scale
        return super().__call__(trajectory, task)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    margin: float

    def score(self, trajectory, task):
        return self.margin


@functools.cache
def cached():
    return 0.17


def by_modules(trajectory, task, weight=1):
    from lazy import late

    return helper.score() + library.score() + late() + cached()


@tool(timeout=5, max_output=900)
def lookup(word: str) -> str:
    """Look a word up."""
    return word * helper.REPEATS


class Game:
    size = 18

    def reset(self, task):
        self.moves = 0

    def step(self, message):
        return None, self.size, True


reward = {
    "globals": by_globals,
    "closure": make(0.1),
    "stamped": Stamped(label=uuid.uuid4().hex),
    "logging": logging_reward(),
    "object": Reward(Scorer(0.19, "first key", ["earlier"]), weight=0.2),
    "method": Slotted(0.21).score,
    "modules": functools.partial(by_modules, weight=0.22),
    "library": library.make(0.23),
    "judge": Judge(base_url="http://127.0.0.1:3", model="small", api_key="third"),
}
recipe = Recipe(model="any", tasks=[{"prompt": "Hi."}], agent=AgentLoop([lookup], env=Game), reward=reward)
''',
    "helper.py": "REPEATS = 24\nOFFSET = 0.25\nUNUSED = 0.26\n\ndef score():\n    return OFFSET + 0.27\n",
    "lazy.py": "def late():\n    return 0.28  # imported late\n",
    "site-packages/library.py": "def score():\n    return 0.29\n\ndef make(size):\n    return lambda *_: size + 0.31\n",
}


def write_project(folder, old="", new=""):
    assert not old or sum(text.count(old) for text in FILES.values()) == 1
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new) if old else text)


def identity_of(recipe):
    return json.loads(json.dumps(identity("train", recipe, plan(recipe, "train", recipe.tasks).tasks)))


def project_identity(folder, *edit):
    write_project(folder, *edit)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site-packages")
        try:
            return identity_of(Recipe.load(folder / "recipe.py"))
        finally:
            del sys.modules["helper"], sys.modules["library"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return project_identity(tmp_path_factory.mktemp("project"))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("0.11", "0.5", "PENALTY"),
        ("= -3", "= 3", "TIMEOUT_PENALTY"),
        ('"answer"', '"solution"', "ANSWER_KEY"),
        ('"gamma"', '"delta"', "WORDS"),
        ("number * 7", "min(number, 1998) * 7", "TABLE"),
        ("0.12", "0.5", "CONFIG[bonus]"),
        ('"aye"', '"nay"', "GOOD_TOKEN"),
        ("1234", "4321", "SECRET"),
        ("0.32", "0.5", "OUTCOMES[timeout]"),
        ("0.33", "0.5", "OUTCOMES[won]"),
        ("0.13", "0.5", "ARGS.scale"),
        ("yes|no", "yes", "PATTERN"),
        ("0.14", "0.5", "VECTOR"),
        ("= Mode.STRICT", "= Mode.LOOSE", "MODE"),
        ("0.15", "0.5", "floor"),
        ("make(0.1)", "make(-5)", "weight"),
        ('"z"', '"w"', "closure"),
        ("0.16", "0.5", "super"),
        ("0.17", "0.5", "cached"),
        ("size = 18", "size = 5", "size"),
        ("0.19", "0.5", "_scale"),
        ("weight=0.2)", "weight=1.0)", "weight"),
        ("0.21", "0.5", "margin"),
        ("0.22", "0.5", "weight"),
        ("0.23", "0.5", "size"),
        ("= 24", "= 5", "its agent changed"),
        ("0.25", "0.5", "helper.score > OFFSET"),
        ("0.27", "0.5", "helper.score"),
        ("0.28", "0.5", "modules"),
        ("max_output=900", "max_output=500", "max_output"),
        ('"small"', '"large"', "model"),
    ],
)
def test_a_change_is_noticed_and_named(original, tmp_path, old, new, named):
    [change] = changes(original, project_identity(tmp_path, old, new))
    assert named in change


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# counted", "\n"),
        ("# imported late", ""),
        ("\ncalls = 0", "\ncalls = 9"),
        ('"calls": 0', '"calls": 9'),
        ('"warm": 1', '"warmer": 2'),
        ("seen=[]", "seen=[1]"),
        ('"no marker"', "__file__"),
        ("CRASH_AT = -1", "CRASH_AT = 7"),
        ('"earlier"', '"later"'),
        ('"steps": 40', '"steps": 80'),
        ("runs/first", "runs/second"),
        ("first secret", "second"),
        ("first key", "second"),
        ('"third"', "None"),
        ('"x": "first"', '"x": "second"'),
        (":1/v1", ":4/v1"),
        (":2/score", ":4/score"),
        ("timeout=31", "timeout=60"),
        ("timeout=5", "timeout=60"),
        ("0.26", "0.5"),
        ("0.29", "0.5"),
        ("0.31", "0.5"),
    ],
)
def test_state_secrets_comments_and_libraries_may_change(original, tmp_path, old, new):
    assert changes(original, project_identity(tmp_path, old, new)) == []


def test_another_process_finds_the_same(original, tmp_path):
    write_project(tmp_path)
    script = """
import json, sys
sys.path.append("site-packages")
from recipe import recipe
from agentrl.identity.code_fingerprint import code_fingerprint
print(json.dumps(code_fingerprint("reward", [recipe.reward])))
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert json.loads(printed) == original["reward"]["places"]


@pytest.fixture
def recipe(tmp_path):
    return toy_recipe(save_model(tmp_path / "project/model"), steps=1, group_size=2, eval_samples=1)


def test_the_objects_of_one_call_serve_for_the_next_until_the_user_changes_them(recipe, tmp_path):
    def remember(log, entry):
        log.append(entry)

    log, options = [], {"scale": 1.0, "calls": 0}

    def reward(trajectory, task):
        remember(log, trajectory.final_answer)
        alias = options
        alias["calls"] += 1
        return options["scale"] * len(trajectory.final_answer)

    agentrl.evaluate(recipe, reward=reward)
    for steps in (1, 2):
        agentrl.train(recipe, tmp_path / "run", reward=reward, steps=steps)
    options["scale"] = -1.0
    with pytest.raises(ConfigError, match=r"its reward changed, at .*options\[scale\]"):
        agentrl.train(recipe, tmp_path / "run", reward=reward, steps=3)


def test_a_rollout_notices_a_late_change_in_its_generator(recipe, tmp_path):
    def rows(last):
        yield from ({"prompt": word} for word in "abcdefghijk" + last)

    for _ in range(2):
        assert len(agentrl.rollout(recipe, tmp_path / "run", tasks=rows("l"))) == 24
    with pytest.raises(ConfigError, match="gives other tasks"):
        agentrl.rollout(recipe, tmp_path / "run", tasks=rows("m"))


def change_one_weight(folder):
    file = Path(folder, "model.safetensors")
    weights = load_file(file)
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] += 1
    save_file(weights, file, {"format": "pt"})


@pytest.mark.parametrize("command", [agentrl.evaluate, agentrl.rollout, agentrl.train])
def test_other_weights_at_the_same_path_are_refused(recipe, tmp_path, command):
    command(recipe, tmp_path / "run")
    Path(recipe.model, "README.md").write_text("Notes do not count.")
    command(recipe, tmp_path / "run")
    change_one_weight(recipe.model)
    with pytest.raises(ConfigError, match="the files of its model"):
        command(recipe, tmp_path / "run")


@pytest.mark.parametrize("helper", ["teacher", "reward_model"])
def test_a_project_that_moved_with_its_models_resumes(recipe, tmp_path, helper):
    if helper == "teacher":
        save_model(tmp_path / "project/other")
        recipe = recipe.override(algorithm="distill")
    else:
        kind = transformers.AutoModelForSequenceClassification
        save_model(tmp_path / "project/other", kind, num_labels=1, pad_token_id=0)
    agentrl.train(recipe, tmp_path / "project/run", **{helper: str(tmp_path / "project/other")})
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    recipe = recipe.override(model=moved / "model", steps=2, **{helper: str(moved / "other")})
    assert agentrl.train(recipe, moved / "run").metrics[-1]["step"] == 2
    change_one_weight(moved / "other")
    with pytest.raises(ConfigError, match=f"the files of its {helper}"):
        agentrl.train(recipe, moved / "run")


def test_a_hub_name_stands_for_its_revision(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    cache, found = tmp_path / "models--someone--toy", []
    (cache / "refs").mkdir(parents=True)
    for revision in ("a" * 40, "b" * 40):
        shutil.copytree(recipe.model, cache / "snapshots" / revision)
        (cache / "refs/main").write_text(revision)
        found.append(identity_of(recipe.override(model="someone/toy")))
    [change] = changes(*found)
    assert "a" * 40 in change
    assert changes(found[0], identity_of(recipe.override(model=cache / "snapshots" / ("a" * 40)))) == []


@pytest.mark.parametrize(("name", "row"), [("small", 0), ("layer", slice(None)), ("embed_tokens", 77)])
def test_large_weights_are_sampled_yet_any_trained_tensor_shows(tmp_path, monkeypatch, name, row):
    monkeypatch.setattr(model_fingerprint, "_WHOLE_BYTES", 2**20)
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))
    shapes = {"small": (8, 8), "layer": (256, 256), "embed_tokens": (256, 256), "large": (2048, 2048)}
    weights = {key: torch.zeros(shape) for key, shape in shapes.items()}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    before = model_fingerprint.folder_fingerprint(tmp_path)
    assert sum(sizes) < 2**19
    weights[name][row] += 1
    save_file(weights, tmp_path / "adapter_model.safetensors")
    assert model_fingerprint.folder_fingerprint(tmp_path) != before


@pytest.fixture
def released(tmp_path):
    """The runs of release 0.1.0, in a project that has moved since."""
    folder = shutil.copytree(Path(__file__).parents[1] / "released/0.1.0", tmp_path / "released")
    for file in folder.glob("*/run.json"):
        file.write_text(file.read_text().replace("{models}", str(tmp_path / "gone")))
    return folder


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_a_released_run_keeps_a_default_that_has_changed(released, monkeypatch, name):
    monkeypatch.setitem(identity_module.OLD_DEFAULTS, "learning_rate", 1e-2)
    recipe = released_recipe(name, released / "models").override(learning_rate=Recipe.learning_rate, steps=4)
    assert agentrl.train(recipe, released / name).metrics[-1]["learning_rate"] == 1e-2
    with pytest.raises(ConfigError, match=r"learning_rate was 0\.01"):
        agentrl.train(recipe, released / name, learning_rate=0.5)
    with pytest.raises(ConfigError, match="its reward changed"):
        agentrl.train(recipe, released / name, reward=lambda trajectory, task: 1.0)


def test_a_newer_run_that_chose_an_old_default_must_go_on_choosing_it(recipe, tmp_path, monkeypatch):
    monkeypatch.setitem(identity_module.OLD_DEFAULTS, "learning_rate", recipe.learning_rate)
    agentrl.train(recipe, tmp_path / "run")
    with pytest.raises(ConfigError, match="learning_rate was"):
        agentrl.train(recipe, tmp_path / "run", learning_rate=Recipe.learning_rate)
