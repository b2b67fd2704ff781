"""agentrl's uses of other libraries' private names: that they still work, and that they stay in one package."""

import ast
import inspect
import json
import platform
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import agentrl
from agentrl.private_apis import torch as private_torch
from agentrl.private_apis import transformers as private_transformers
from tests.architectures import stock_model
from tests.vllm.kit import PYTHON

PACKAGE = Path(agentrl.__file__).parent
LIBRARIES = ("ray", "torch", "transformers", "vllm")
DOCUMENTED_MODULES = {
    "ray.exceptions",
    "ray.util.scheduling_strategies",
    "torch.distributed",
    "torch.distributed.checkpoint",
    "torch.distributed.device_mesh",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.func",
    "torch.nn",
    "torch.nn.attention.flex_attention",
    "torch.nn.functional",
    "torch.overrides",
    "torch.utils.checkpoint",
    "torch.utils.tensorboard",
    "transformers.modeling_outputs",
    "transformers.utils.logging",
    *LIBRARIES,
}
OF_PYTHON = {"_asdict", "_replace", "_exit", "_current_frames", "_base_executable", "_run", "_context", "_signal"}
"""Underscore names of the standard library."""


def modules():
    return {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if "private_apis" not in path.parts}


def own_names(tree):
    """What a module defines or assigns, as opposed to what it reads from other objects."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
            yield node.attr


def private_uses(tree, allowed):
    for node in ast.walk(tree):
        imported, names = [], []
        if isinstance(node, ast.Import):
            imported = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            documented = node.module in DOCUMENTED_MODULES
            imported = [f"{node.module}.{a.name}" for a in node.names if not documented or a.name.startswith("_")]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "import_extra":
            imported = [ast.unparse(node.args[0]).strip("'")]
        elif isinstance(node, ast.Attribute):
            names = [node.attr]
            if ast.unparse(node) == "torch.ops":
                yield "torch.ops"
        elif isinstance(node, ast.keyword):
            names = [node.arg or ""]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value] if re.fullmatch(r"_[a-z]+(_[a-z0-9]+)+", node.value) else []
        yield from (name for name in imported if name.split(".")[0] in LIBRARIES and name not in DOCUMENTED_MODULES)
        yield from (name for name in names if re.match("_[a-zA-Z]|__ray", name) and name not in allowed)


def test_no_private_name_of_a_library_appears_outside_the_package():
    trees = modules()
    allowed = OF_PYTHON | {name for tree in trees.values() for name in own_names(tree)}
    found = [f"{path.relative_to(PACKAGE)}: {use}" for path in trees for use in private_uses(trees[path], allowed)]
    assert not found


@pytest.mark.parametrize(
    "code",
    [
        "from torch.utils._pytree import tree_map",
        "from transformers.models.auto import modeling_auto",
        "import ray._private.worker",
        "import_extra('vllm.distributed', 'vllm')",
        "torch.ops.aten.add",
        "config._attn_implementation = 'eager'",
        "getattr(model, '_keep_in_fp32_modules', None)",
        "ray.init(_temp_dir='a')",
        "actor.__ray_call__",
    ],
)
def test_the_search_finds_each_kind_of_use(code):
    assert list(private_uses(ast.parse(code), OF_PYTHON))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_module_imports_no_other_library(library):
    pytest.importorskip("ray")
    code = f"import sys, agentrl.private_apis.{library}; print(*set({LIBRARIES}) & set(sys.modules))"
    assert set(subprocess.check_output([sys.executable, "-c", code], text=True).split()) <= {library}


def test_ray_still_reads_what_is_overridden(monkeypatch, tmp_path):
    ray = pytest.importorskip("ray")
    from agentrl.private_apis import ray as private_ray

    init = inspect.getsource(ray.init)
    assert b"RAY_DISABLE_FAILURE_SIGNAL_HANDLER" in Path(ray._raylet.__file__).read_bytes()
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(private_ray.services)
    assert "ConsolePopen(" in inspect.getsource(private_ray.services.start_ray_process)
    assert private_ray.Config.initialize and private_ray.AuthenticationTokenLoader.instance().reset_cache
    monkeypatch.setattr(private_ray, "_reload_authentication", Mock())  # other tests may be connected
    with private_ray.loopback_options(tmp_path) as options:
        assert all(re.search(rf'kwargs\.pop\(\s*"{name}"', init) for name in options)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used only on x86")
def test_onednn_multiplies_by_a_packed_weight():
    linear, inputs = torch.nn.Linear(8, 4).requires_grad_(False), torch.randn(3, 8)
    packed = private_torch.onednn_pack(linear.weight, 32)
    torch.testing.assert_close(private_torch.onednn_linear(inputs, packed, linear.bias), linear(inputs))
    assert isinstance(private_torch.onednn_takes_bfloat16(), bool)


def test_layer_norm_backward_gives_autograds_gradients():
    inputs, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    gradient = torch.randn(3, 8)
    output, mean, scale = torch.native_layer_norm(inputs, (8,), weight, None, 1e-5)
    expected = torch.autograd.grad(output, (inputs, weight), gradient)
    torch.testing.assert_close(private_torch.layer_norm_backward(gradient, inputs, mean, scale, weight), expected)


def test_torchs_containers_and_jagged_tensors():
    assert private_torch.tree_leaves(private_torch.tree_map(max, {"a": [1, 4]}, {"a": [2, 3]})) == [2, 4]
    values, offsets = torch.arange(3), torch.tensor([0, 1, 3])
    jagged = private_torch.nested_view_from_values_offsets(values, offsets, min_seqlen=1, max_seqlen=2)
    assert [row.tolist() for row in jagged.unbind()] == [[0], [1, 2]]


def test_transformers_parses_a_field_alone():
    spec = {"start_anchor": "unused", "fields": {"call": {"open": "<", "close": ">", "content": "json"}}}
    template = private_transformers.load_response_template(spec)
    field = template.fields["call"]
    assert field.open_re.match("<") and field.close_re.match(">") and field.content == "json"
    assert private_transformers.process_field("[1]", field, {}) == [1]
    events = private_transformers.ResponseParser(template, prefix="").feed("<[1]> ")
    assert [event["value"] for event in events if event["type"] == "region_close"] == [[1]]


def test_what_a_model_keeps_to_itself(tmp_path):
    model = stock_model()
    model.save_pretrained(tmp_path)
    assert private_transformers.cached_file(str(tmp_path), "config.json") == str(tmp_path / "config.json")
    parameters = dict(model.named_parameters())
    assert private_transformers.as_in_checkpoint(model, parameters).keys() == parameters.keys()
    assert private_transformers.float32_modules(model) == []
    assert private_transformers.swap_attention(model.config, "unknown") == "eager"
    with pytest.raises(KeyError, match="unknown"):
        model(torch.tensor([[1]]))


@pytest.mark.vllm
def test_vllm_starts_a_communicator_from_a_rendezvous():
    code = (
        "import inspect, json; from vllm.distributed.weight_transfer.nccl_common import trainer_init\n"
        "print(json.dumps([p.default is p.empty for p in inspect.signature(trainer_init).parameters.values()]))"
    )
    output = subprocess.check_output([PYTHON, "-c", code], text=True)
    assert sum(json.loads(output.splitlines()[-1])) == 1
