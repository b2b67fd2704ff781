"""Which of a model's weights are split among ranks, by transformers' own plans, and whether a layout can do that."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
import transformers
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn import Module, Parameter

from agentrl.errors import ConfigError
from agentrl.models.adapters import factor_names
from agentrl.private_apis.transformers import expanded_plan, float32_modules, split_experts, split_matrices
from agentrl.trainers.torch.config import TorchConfig
from agentrl.trainers.torch.mesh import Mesh

AXES = {
    "colwise": 0,
    "colwise_gather_output": 0,
    "embedding_rowwise": 0,
    "rowwise": 1,
    "rowwise_split_input": 1,
    "embedding_colwise": 1,
    "mla_kv_a_proj": None,
    "replicate": None,
    "local_params": None,
    "replicated_with_grad_allreduce": None,
}
"""The styles that a plan for matrices may use, each with the axis along which it splits a weight."""
PAIRED = ("colwise", "rowwise")
"""One's split output is the other's input. Any other style can be left out without changing the result."""
DISPATCH = "ep_dispatch_experts"


@dataclass(kw_only=True)
class Splits:
    """All keys are names of the model's modules and parameters. With nothing to split, all are empty."""

    config: TorchConfig
    matrix_styles: dict[str, str] = field(default_factory=dict)
    expert_styles: dict[str, str] = field(default_factory=dict)
    matrices: dict[str, int] = field(default_factory=dict)
    """The axis of each parameter that `train_tensor_parallel` splits."""
    experts: set[str] = field(default_factory=set)
    """The parameters that `expert_parallel` splits, along their first axis."""
    partial: set[str] = field(default_factory=set)
    """Parameters that are not split, but meet only a rank's part of a split tensor. Their gradients add up."""

    @classmethod
    def of(cls, model: Any, config: TorchConfig) -> Self:
        """Raises `ConfigError` if the model has no plan, or the layout does not divide it. It needs no weights."""
        splits = cls(config=config)
        if not config.splits():
            return splits
        if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
            raise ConfigError(f"{next(iter(config.splits()))} needs transformers 5.27 or newer")
        # Under `train_tensor_parallel` alone this plan still serves: it gives each rank a part of the tokens.
        splits._plan_experts(model, config.expert_parallel)
        if config.train_tensor_parallel > 1:
            splits._plan_matrices(model, config.train_tensor_parallel)
        exact = float32_modules(model)
        if kept := [name for name in (*splits.matrices, *splits.experts) if any(part in name for part in exact)]:
            raise ConfigError(f"{next(iter(config.splits()))} cannot split {kept[0]}, which must stay in float32")
        splits._add_factors(model)
        return splits

    def parts(self, name: str) -> int | None:
        """Into how many parts a parameter is split, if a plan has it."""
        if name in self.experts:
            return self.config.expert_parallel
        return self.config.train_tensor_parallel if name in self.matrices else None

    def apply(self, model: Any, unit: Module, mesh: Mesh) -> list[Module]:
        """Split what is in this part of the model and not split yet. Returns its modules of experts."""
        inside = {name for name, _ in unit.named_modules(prefix=_name_of(model, unit))}
        matrix_styles = _take(self.matrix_styles, inside)
        expert_styles = _take(self.expert_styles, inside)
        head = model.get_output_embeddings()
        is_tied = head.weight is model.get_input_embeddings().weight
        if matrix_styles:
            split_matrices(model, mesh.tp, matrix_styles)
        if expert_styles:
            split_experts(model, mesh.ep, mesh.tp, expert_styles)
        if is_tied:
            head.weight = model.get_input_embeddings().weight
        for weight in matrix_styles | expert_styles:
            for name in filter(self.parts, factor_names(weight)):
                factor: Any = model.get_submodule(name.removesuffix(".weight"))
                grid = mesh.ep if name in self.experts else mesh.tp
                split = distribute_tensor(factor.weight, grid, [Shard(self.matrices.get(name, 0))], src_data_rank=None)
                factor.weight = Parameter(split, factor.weight.requires_grad)
        return [model.get_submodule(name) for name, style in expert_styles.items() if style == DISPATCH]

    def _plan_experts(self, model: Any, size: int) -> None:
        styles = _in_decoder(model, model.ep_plan)
        parameters = dict(model.named_parameters())
        stacks = {name: parameters[name] for name in styles if name in parameters}
        if DISPATCH not in styles.values() or any(styles[name] != "grouped_gemm" for name in stacks):
            if size > 1:
                raise ConfigError(f"transformers has no plan for expert_parallel in a {model.config.model_type} model")
            return
        for stack in stacks.values():
            _check_divides("expert_parallel", size, len(stack), "experts")
        self.expert_styles = styles
        self.experts = set(stacks)

    def _plan_matrices(self, model: Any, size: int) -> None:
        text = model.config.get_text_config()
        planned = _in_decoder(model, model.tp_plan)
        styles = {name: style for name, style in planned.items() if name not in self.expert_styles}
        lacking = f"transformers has no plan for train_tensor_parallel in a {model.config.model_type} model"
        if not text.base_model_tp_plan:
            raise ConfigError(lacking)
        if unknown := set(styles.values()) - AXES.keys():
            raise ConfigError(f"{lacking} that agentrl can train with: it uses the style {min(unknown)}")
        for name, weight in model.named_parameters(remove_duplicate=False):
            if name not in styles:
                continue
            axis = AXES[styles[name]]
            if styles[name] == "replicated_with_grad_allreduce":
                self.partial.add(name)
            if axis is None or axis >= weight.ndim:  # the bias of a rowwise layer stays whole
                continue
            if weight.ndim > 2:
                raise ConfigError(f"{lacking} that agentrl can train with: {name} is not a matrix")
            if styles[name] in PAIRED:
                _check_heads(model, name, styles[name], size)
                _check_divides("train_tensor_parallel", size, weight.shape[axis], f"features of {name}")
            if weight.shape[axis] % size == 0:
                self.matrices[name] = axis
        self._keep_tied_alike(model, styles)
        split_modules = {name.rpartition(".")[0] for name in self.matrices}
        for name, style in styles.items():
            is_split = name in self.matrices or name in split_modules or name.rpartition(".")[0] in split_modules
            # The gradients of `partial` are summed once in a step, where that style would do so in every pass.
            if is_split or (AXES[style] is None and style != "replicated_with_grad_allreduce"):
                self.matrix_styles[name] = style

    def _keep_tied_alike(self, model: Any, styles: dict[str, str]) -> None:
        """A matrix that is both the embeddings and the output projection is split in one way, or not at all."""
        modules = model.get_input_embeddings(), model.get_output_embeddings()
        if modules[0].weight is modules[1].weight:
            first, second = (f"{_name_of(model, module)}.weight" for module in modules)
            styles.pop(second, None)
            if self.matrices.get(first) != self.matrices.get(second):
                for name in (first, second, second.removesuffix("weight") + "bias"):
                    self.matrices.pop(name, None)

    def _add_factors(self, model: Any) -> None:
        """An adapter's factor is split where it shares the split axis with its weight."""
        names = dict(model.named_parameters())
        for weight in [*self.experts, *self.matrices]:
            a, b = factor_names(weight)
            if a not in names:
                continue
            if weight in self.experts:
                self.experts |= {a, b}
                continue
            axis = self.matrices[weight]
            self.matrices[a if axis else b] = axis
            self.partial.add(b if axis else a)


def decoder_parameters(model: Any) -> set[Parameter]:
    return {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}


def _in_decoder(model: Any, plan: dict[str, str] | None) -> dict[str, str]:
    """The plan's style for each module and parameter. A vision tower stays whole, since not all ranks have images."""
    inside = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return _take(expanded_plan(model, plan or {}), {name for name, each in model.named_modules() if each in inside})


def _take(styles: dict[str, str], modules: set[str]) -> dict[str, str]:
    """Remove and return the styles of these modules and of their own parameters."""
    return {name: styles.pop(name) for name in list(styles) if name in modules or name.rpartition(".")[0] in modules}


def _name_of(model: torch.nn.Module, module: Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def _check_heads(model: Any, weight: str, style: str, size: int) -> None:
    """No head of attention may be cut in two."""
    path, layer, _ = weight.rsplit(".", 2)
    if "att" not in path.rpartition(".")[2] or style != "colwise":
        return
    _check_divides("train_tensor_parallel", size, model.config.get_text_config().num_attention_heads, "attention heads")
    attention = model.get_submodule(path)
    if layer == "k_proj" and (width := getattr(attention, "head_dim", None)):
        _check_divides("train_tensor_parallel", size, attention.k_proj.out_features // width, "key and value heads")


def _check_divides(setting: str, size: int, count: int, what: str) -> None:
    if count % size:
        raise ConfigError(f"{setting} is {size}, which does not divide the model's {count} {what}")
