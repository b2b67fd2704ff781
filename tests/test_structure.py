"""The package keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grimp

from tests.commands.toy import save_model

ROOT = Path(__file__).parents[1]
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_no_two_classes_have_one_name():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "agentrl").rglob("*.py")]
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []


def test_no_import_is_part_of_a_cycle():
    graph = grimp.build_graph("agentrl", exclude_type_checking_imports=True, cache_dir=None)
    order = graphlib.TopologicalSorter({each: graph.find_modules_directly_imported_by(each) for each in graph.modules})
    assert len(list(order.static_order())) > 100


def test_the_architecture_names_real_files_and_a_core_that_reads_in_a_day():
    def files(text):
        return {ROOT / "agentrl" / name for name in re.findall(r"`(\w+/[\w/]*(?:\.py)?|\w+\.py)`", text)}

    assert [path for path in files(ARCHITECTURE) if not path.exists() and "NAME" not in str(path)] == []
    core = files(ARCHITECTURE.partition("## Reading order")[2].partition("\n## ")[0])
    sources = {file for path in core for file in (path.glob("*.py") if path.is_dir() else [path])}
    assert 2000 < sum(len(file.read_text().splitlines()) for file in sources) <= 5000


NEW_ALGORITHM = """
from agentrl.trainers.algorithms.grpo import Grpo

class Doubling(Grpo):
    def advantages(self, rewards):
        return [0.0] * len(rewards)

    @staticmethod
    def policy_loss(tokens):
        return -tokens.logprobs * (1 + tokens.columns["sampler_doubled"])

ALGORITHM = Doubling
"""
NEW_ENGINE = """
from agentrl.engines.embedded.provider import EmbeddedProvider

class Announcing(EmbeddedProvider):
    async def connect(self):
        print("the new engine starts")

PROVIDER = Announcing
"""
NEW_FIELD = {
    "    images: list[PlacedImage] = field(": '    doubled: list[int] = _per_token("int32", -1)\n',
    "        self.mask += [1] * len(tokens)": "        self.doubled += [2 * token.id for token in tokens]\n",
}
USING_THEM = """
import os, sys, agentrl
from agentrl.store import read_episodes

before = dict(os.environ), list(sys.path)
recipe = agentrl.Recipe.load("project/recipe.py")
run = agentrl.train(recipe, "run", algorithm="doubling", engine="announcing")
assert run.metrics[0]["grad_norm"] > 0
assert sys.path == before[1] and not [name for name in os.environ.keys() - before[0] if "CAPACITY" in name]
[segment] = next(read_episodes("run/store")).trajectory.segments
assert segment.sampled("doubled") == [2 * each for each in segment.sampled("ids")]
assert {episode.trajectory.segments[0].doubled[0] for episode in read_episodes(sys.argv[1])} == {-1}
"""
RECIPE = """
from agentrl import Recipe

def reward(trajectory, task):
    import neighbour
    return neighbour.VALUE

recipe = Recipe(model="toy", tasks=[{"prompt": "a"}], reward=reward, steps=1, max_new_tokens=2)
"""


def test_an_algorithm_an_engine_and_a_per_token_field_each_take_one_file(tmp_path):
    package = Path(shutil.copytree(ROOT / "agentrl", tmp_path / "agentrl"))
    (package / "trainers/algorithms/doubling.py").write_text(NEW_ALGORITHM)
    (package / "engines/announcing").mkdir()
    (package / "engines/announcing/provider.py").write_text(NEW_ENGINE)
    source = (package / "trajectory.py").read_text()
    for place, line in NEW_FIELD.items():
        source = source.replace(place, line + place)
    (package / "trajectory.py").write_text(source)
    save_model(tmp_path / "toy")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/recipe.py").write_text(RECIPE)
    (tmp_path / "project/neighbour.py").write_text("VALUE = 1.0")
    older_store = shutil.copytree(ROOT / "tests/released/0.1.0/grpo/store", tmp_path / "older")
    printed = subprocess.check_output([sys.executable, "-c", USING_THEM, older_store], cwd=tmp_path, text=True)
    assert "the new engine starts" in printed
