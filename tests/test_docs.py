"""The examples of the README and the manual run, and their links lead somewhere."""

import ast
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from types import ModuleType

import pytest
from transformers import AutoTokenizer

from agentrl import AgentLoop, ChatFormat, Recipe, Run, Session
from agentrl.cli import build_parser, main
from agentrl.settings import Settings
from agentrl.testing import ScriptedEngine
from tests.real_configs import config_folder

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def agentrl_commands(page):
    """The arguments of each `agentrl` command in a page's shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("agentrl ")]


def save_files(page, folder):
    """Save each Python block under the name that its first line gives."""
    for block in blocks(page, "python"):
        (folder / re.match(r"# (\w+\.py)\n", block)[1]).write_text(block)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page not in (README, TUTORIAL)],
    ids=lambda page: page.name,
)
async def test_the_examples_run(page, tiny_model, tmp_path, monkeypatch):
    """A page's blocks share a namespace. A recipe's model is swapped for a small one, and its run for a short one."""
    check = Recipe.__post_init__

    def shrink(recipe):
        small = {"model": tiny_model, "steps": 1, "max_new_tokens": 4, "freeze_layers": 0}
        vars(recipe).update(small if str(recipe.model).startswith("HuggingFaceTB/") else {})
        check(recipe)

    monkeypatch.setattr(Recipe, "__post_init__", shrink)
    monkeypatch.chdir(tmp_path)
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in blocks(page, "python"):
        result = eval(compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
        if inspect.iscoroutine(result):
            await result


@pytest.mark.parametrize(
    ("env", "script", "reward"),
    [
        ("Parity", ["hmm", "even"], 0.5),
        ("Shop", ['CALL buy {"item": "tea"}', "Done."], 1),
        ("Shop", ['CALL buy {"item": "jam"}', "Done."], 0),
    ],
)
async def test_the_envs_of_the_manual_give_their_rewards(env, script, reward):
    defined = {}
    exec("".join(block for block in blocks(ROOT / "docs/envs.md", "python") if "def step" in block), defined)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    replies = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in script]
    session = Session(ScriptedEngine(replies), ChatFormat(tokenizer))
    assert await AgentLoop(env=defined[env])(session, {"prompt": "Buy tea.", "item": "tea", "below": 1}) == reward


@pytest.fixture
def readme_commands(tmp_path, monkeypatch):
    """The README's commands by name, in a folder that has its recipe and the sample tasks."""
    save_files(README, tmp_path)
    shutil.copytree(ROOT / "examples/harbor_tasks", tmp_path / "examples/harbor_tasks")
    monkeypatch.chdir(tmp_path)
    return {command[0]: command for command in agentrl_commands(README)}


def test_the_recipe_in_the_readme_fits_the_gpu_that_it_names(readme_commands, tmp_path):
    shape = config_folder(Path(Recipe.load("coder.py").model).name, tmp_path)
    assert main([*readme_commands["plan"], "--model", shape]) == 0


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_recipe_in_the_readme_trains_a_tiny_model(readme_commands, tiny_model):
    small = shlex.split("--max-tokens 1000 --max-new-tokens 4 --group-size 2 --groups-per-step 1 --steps 1")
    for name in ("check", "train"):
        assert main([*readme_commands[name], "--model", tiny_model, *small]) == 0
    (row,) = Run.load(readme_commands["view"][1]).metrics
    assert (row["episodes"], row["failed_episodes"], row["reward"]) == (2, 0, 0)


@pytest.mark.slow
def test_the_tutorial_learns_as_it_is_printed(tmp_path):
    save_files(TUTORIAL, tmp_path)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    checked, _, _, evaluated, answered = (
        subprocess.check_output(["bash", "-ec", block], cwd=tmp_path, env=env, text=True)
        for block in blocks(TUTORIAL, "sh")
    )
    assert blocks(TUTORIAL, "text")[0].strip() in checked
    sft, rl = (Run.load(tmp_path / "runs" / name).metrics for name in ("sft", "rl"))
    assert sft[0]["eval_reward"] == 0 and 0.2 <= sft[-1]["eval_reward"] <= 0.8
    assert rl[-1]["eval_reward"] > 0.8 and json.loads(evaluated)["reward"] > 0.8
    assert answered.strip() == "Oslo"


def test_every_command_parses():
    commands = [command for page in PAGES for command in agentrl_commands(page)]
    parser = build_parser()
    assert len(commands) > 30 and all(parser.parse_args(command) for command in commands)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()] == []


def test_the_reference_has_every_setting_as_it_is_declared():
    reference = (ROOT / "docs/settings.md").read_text()
    for spec in fields(Settings):
        assert f"| `{spec.name}` | `{spec.default!r}` | {spec.metadata['about']}" in reference
