"""What the package tells editors, installers and people who come from another library."""

import ast
import importlib
import inspect
import re
import sys
from dataclasses import fields
from importlib import metadata
from pathlib import Path

import pytest

import agentrl
from agentrl.errors import import_extra

ROOT = Path(__file__).parents[1]


def test_type_checkers_see_the_names_that_load_lazily():
    stub = ast.parse(Path(agentrl.__file__).with_suffix(".pyi").read_text())
    typed = {alias.asname: node.module for node in stub.body for alias in node.names if alias.asname}
    assert len(typed) > 30 and typed.keys() <= set(dir(agentrl))
    for name, home in typed.items():
        assert getattr(agentrl, name) is getattr(importlib.import_module(f"agentrl.{home}"), name)


@pytest.mark.parametrize("name", ["rewards", "store", "testing", "tools"])
def test_a_package_that_the_manual_names_needs_no_import_of_its_own(name, monkeypatch):
    monkeypatch.delitem(vars(agentrl), name, raising=False)
    assert getattr(agentrl, name).__name__ == f"agentrl.{name}"


def test_a_star_import_spares_the_users_own_names():
    scope = {"tools": [], "tasks": []}
    exec("from agentrl import *", scope)
    assert scope["tools"] == scope["tasks"] == [] and scope["train"] is agentrl.train
    assert not any(map(inspect.ismodule, scope.values()))


def test_the_manual_lists_every_extra():
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/install.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(metadata.metadata("agentrl").get_all("Provides-Extra"))


def test_every_extra_that_the_code_names_is_declared():
    code = "".join(path.read_text() for path in (ROOT / "agentrl").rglob("*.py"))
    named = re.findall(r'(?:import_extra[(,] ?|needs_extra: ClassVar = \()[\w".]+, "([\w-]+)"\)', code)
    assert len(named) > 10 and not set(named) - set(metadata.metadata("agentrl").get_all("Provides-Extra"))


def test_a_missing_extra_never_sends_the_user_to_the_name_on_pypi(monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)
    with pytest.raises(agentrl.ConfigError, match=r"run: pip install 'httpx>=[^']*' 'ray[^']*' 'zlib-ng[^']*'$"):
        import_extra("httpx", "vllm-client")
    monkeypatch.setattr(metadata, "requires", lambda name: metadata.distribution("is not installed"))
    with pytest.raises(agentrl.ConfigError, match=re.escape("checkout: pip install '.[vllm-client]'")):
        import_extra("httpx", "vllm-client")


def test_the_settings_in_the_migration_table_exist_here_and_in_trl():
    from trl import GRPOConfig, GRPOTrainer

    table = (ROOT / "docs/migrating.md").read_text().partition("## Settings")[2].partition("## Algorithms")[0]
    rows = [line.split("|") for line in table.splitlines() if line.startswith("| `")]
    ours, theirs = ({name for row in rows for name in re.findall(r"`(\w+)`", row[column])} for column in (1, 3))
    assert len(ours) > 30 and ours <= {spec.name for spec in fields(agentrl.Recipe)}
    assert theirs <= {spec.name for spec in fields(GRPOConfig)} | set(inspect.signature(GRPOTrainer).parameters)
