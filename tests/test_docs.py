"""Every Python block of the README and the manual runs. The blocks of one page share a namespace."""

import ast
import inspect
import re
import sys
from dataclasses import fields
from pathlib import Path
from types import ModuleType

import pytest

from agentrl import Recipe
from agentrl.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
async def test_the_examples_run(page, tiny_model, tmp_path, monkeypatch):
    """A recipe's model is swapped for a small one, and its run for a short one."""
    check = Recipe.__post_init__

    def shrink(recipe):
        small = {"model": tiny_model, "steps": 1, "max_new_tokens": 4}
        vars(recipe).update(small if str(recipe.model).startswith("HuggingFaceTB/") else {})
        check(recipe)

    monkeypatch.setattr(Recipe, "__post_init__", shrink)
    monkeypatch.chdir(tmp_path)
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        result = eval(compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
        if inspect.iscoroutine(result):
            await result


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_setting_as_it_is_declared():
    reference = (ROOT / "docs/settings.md").read_text()
    for spec in fields(Settings):
        assert f"| `{spec.name}` | `{spec.default!r}` | {spec.metadata['about']}" in reference
