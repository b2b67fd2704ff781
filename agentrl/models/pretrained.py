"""Loading a model and its tokenizer or processor, from a hub name or a folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from agentrl.errors import ConfigError
from agentrl.models.text_only_processor import TextOnlyProcessor

UNPACKED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
"""The quantization methods that transformers undoes while it loads, each with the name of its config class."""
_RUN_FILES = ("run.json", "progress.json")


@contextmanager
def loading(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        cause = " ".join(str(error).strip().split("\n\n")[0].split())  # transformers wraps its sentences
        raise ConfigError(f"cannot load the model {model!r} (a hub name or a folder): {cause}") from error


def load_config(model: str) -> Any:
    if Path(model, "adapter_config.json").is_file() and not Path(model, "config.json").is_file():
        raise ConfigError(f"{model} holds only a LoRA adapter; `agentrl train --export merged` writes a whole model")
    if any(Path(model, name).is_file() for name in _RUN_FILES) and not Path(model, "config.json").is_file():
        raise ConfigError(f"{model} is a run or a checkpoint, which only a recipe takes; here, name the run's model/")
    with loading(model):
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    generates = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or takes_images(config)
    if config.is_encoder_decoder or not generates:
        raise ConfigError(f"{model!r} is a {config.model_type} model, not a causal language model")
    return config


def takes_images(config: Any) -> bool:
    known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return known and getattr(config, "vision_config", None) is not None


def context_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def end_ids(generation_config: Any) -> frozenset[int]:
    """The tokens that end a reply. They are all that agentrl takes from a checkpoint's generation config."""
    ids = generation_config.eos_token_id
    return frozenset([ids] if isinstance(ids, int) else ids or ())


def load_processor(model: str, options: Mapping[str, Any] | None = None) -> Any:
    """The processor of a model that takes images, else the tokenizer."""
    config = load_config(model)
    options = {"trust_remote_code": False, **(options or {})}
    with loading(model):
        if not takes_images(config):
            return transformers.AutoTokenizer.from_pretrained(model, **options)
        try:
            return transformers.AutoProcessor.from_pretrained(model, **options)
        except (ImportError, OSError, TypeError, ValueError) as error:  # text needs only the tokenizer
            return TextOnlyProcessor(model, config, transformers.AutoTokenizer.from_pretrained(model, **options), error)


def tokenizer_of(processor: Any) -> Any:
    """A processor's tokenizer. A tokenizer is its own."""
    return getattr(processor, "tokenizer", processor)


def load_model(model: str, dtype: torch.dtype | str = torch.float32) -> Any:
    """A quantized checkpoint is unpacked into `dtype`."""
    config = load_config(model)
    check_quantization(model, config)
    options = {}
    if method := quantization_of(config):
        options["quantization_config"] = getattr(transformers, UNPACKED[method])(dequantize=True)
        dtype = torch.bfloat16 if dtype == "auto" else dtype
    with loading(model):
        loaded, report = _model_class(config).from_pretrained(
            model, dtype=dtype, output_loading_info=True, trust_remote_code=False, **options
        )
    if report["missing_keys"]:  # transformers fills them at random
        raise ConfigError(f"{model!r} is not a whole language model: it has no {min(report['missing_keys'])}")
    return loaded.float() if method and dtype == torch.float32 else loaded  # 5.17 unpacks MXFP4 to bfloat16


def quantization_of(config: Any) -> str | None:
    """The method by which a checkpoint's weights are packed."""
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            return str(settings.get("quant_method", "an unnamed method"))
    return None


def check_quantization(model: str, config: Any) -> None:
    """Refuse a checkpoint whose weights agentrl cannot load itself."""
    method = quantization_of(config)
    if method and method not in UNPACKED:
        raise ConfigError(
            f"{model!r} is quantized with {method}, and agentrl can unpack only {' and '.join(UNPACKED)}: "
            "use the checkpoint that it was made from"
        )


def model_skeleton(model: str) -> Any:
    """The model without its weights: its parameters have names and shapes, and take no memory."""
    config = load_config(model)
    with torch.device("meta"):
        return _model_class(config).from_config(config)


def _model_class(config: Any) -> Any:
    return transformers.AutoModelForImageTextToText if takes_images(config) else transformers.AutoModelForCausalLM


def decoder_layers(model: Any) -> torch.nn.ModuleList:
    config = model.config.get_text_config()
    count = config.num_hidden_layers
    lengths = count, getattr(config, "num_layers", count)  # each of LongCat's layers counts as two hidden ones
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) in lengths:
            return module
    raise ConfigError(f"cannot find the {count} layers of {type(model).__name__}")


def portable_name(model: str) -> str:
    """A name for a model that also holds in an actor, which has another working directory."""
    return str(Path(model).absolute()) if Path(model).is_dir() else model
