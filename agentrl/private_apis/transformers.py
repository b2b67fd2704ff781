"""The parts of transformers' response parser, its hub cache, and what its models keep to themselves."""

import inspect
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from transformers.utils import cached_file as cached_file
from transformers.utils.chat_parsing import ResponseParser as ResponseParser
from transformers.utils.chat_parsing.content_parsers import process_field as process_field
from transformers.utils.chat_parsing.response_templates import load_response_template as load_response_template


def as_in_checkpoint(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Undo the renaming and fusing that transformers did to these tensors when it loaded the model."""
    from transformers.core_model_loading import revert_weight_conversion  # it imports torch, which workers do without

    return revert_weight_conversion(model, tensors)


def published_tensors(model: str) -> dict[str, Any]:
    """Every tensor of the files that `from_pretrained` read, mapped into memory. Nothing is downloaded."""
    from transformers.modeling_utils import _get_resolved_checkpoint_files, load_state_dict

    options: Any = {"local_files_only": True}
    files, _ = _get_resolved_checkpoint_files(model, None, None, None, None, False, download_kwargs=options)
    return {name: tensor for file in files or () for name, tensor in load_state_dict(file).items()}


def loaded_names(model: Any, published: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """For each published name that the model loads: the tensor that it fills, and whether it is converted to do so."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    own = model.state_dict(keep_vars=True)
    found = {}
    for name in published:
        target, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if target in own:
            found[name] = (target, converter is not None)
        elif name in own:
            found[name] = (name, False)
    return found


def float32_modules(model: Any) -> list[str]:
    """Parts of the names of the parameters that must stay in float32."""
    return list(model._keep_in_fp32_modules_strict or ())


def swap_attention(config: Any, implementation: str) -> str:
    """Set a config's attention, and return what it was. `set_attn_implementation` logs warnings for some models."""
    previous = config._attn_implementation
    config._attn_implementation = implementation
    return previous


def rotary_function(module: Any) -> Callable[..., Any] | None:
    """The function with which this module's forward pass rotates queries and keys, if it calls one."""
    forward = inspect.unwrap(type(module).forward)
    is_called = inspect.isfunction(forward) and "apply_rotary_pos_emb" in forward.__code__.co_names
    return forward.__globals__.get("apply_rotary_pos_emb") if is_called else None


def forward_with_rotary(module: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The module's forward pass, calling `function` in place of its `rotary_function`. Its class stays as it is."""
    stock = inspect.unwrap(type(module).forward)
    names = stock.__globals__ | {"apply_rotary_pos_emb": function}
    forward = FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)
    forward.__kwdefaults__ = stock.__kwdefaults__
    return MethodType(forward, module)


def recurrent_cache_layer() -> Any:
    """The class of a cache layer that holds recurrent and convolution states."""
    from transformers.cache_utils import LinearAttentionLayer  # it imports torch, which workers do without

    return LinearAttentionLayer


def expanded_plan(model: Any, plan: dict[str, str]) -> dict[str, str]:
    """A parallel plan without wildcards: the style of each module that it names, and of that module's parameters."""
    return model._expand_parallel_plan(plan)


def split_matrices(model: Any, mesh: Any, styles: dict[str, str]) -> None:
    """Apply an expanded plan for tensor parallelism. Linear layers then compute on plain tensors, as adapters need."""
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism  # since 5.27

    for name, module in model.named_modules():
        if name in styles and styles[name].startswith(("colwise", "rowwise")):
            module._hf_quantized_needs_local_tp = True
    apply_tensor_parallelism(model, mesh, styles)


def split_experts(model: Any, mesh: Any, batch_mesh: Any, styles: dict[str, str]) -> None:
    """Apply an expanded plan for expert parallelism. The ranks of `batch_mesh` read the same tokens."""
    from transformers.distributed.expert_parallel import apply_expert_parallelism  # since 5.27

    apply_expert_parallelism(model, mesh, batch_mesh, styles, ep_implementation="all_to_all")


def plain_version(function: Any) -> Callable[..., Any]:
    """The torch code behind a function that transformers would hand to an installed package of kernels."""
    if not inspect.isfunction(function):  # the `kernels` package has made it a module
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function.forward)
    return inspect.unwrap(function)
