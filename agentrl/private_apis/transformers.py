"""The parts of transformers' response parser, its hub cache, and what its models keep to themselves."""

from typing import Any

from transformers.utils import cached_file as cached_file
from transformers.utils.chat_parsing import ResponseParser as ResponseParser
from transformers.utils.chat_parsing.content_parsers import process_field as process_field
from transformers.utils.chat_parsing.response_templates import load_response_template as load_response_template


def as_in_checkpoint(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Undo the renaming and fusing that transformers did to these tensors when it loaded the model."""
    from transformers.core_model_loading import revert_weight_conversion  # it imports torch, which workers do without

    return revert_weight_conversion(model, tensors)


def float32_modules(model: Any) -> list[str]:
    """Parts of the names of the parameters that must stay in float32."""
    return list(model._keep_in_fp32_modules_strict or ())


def swap_attention(config: Any, implementation: str) -> str:
    """Set a config's attention, and return what it was. `set_attn_implementation` logs warnings for some models."""
    previous = config._attn_implementation
    config._attn_implementation = implementation
    return previous
