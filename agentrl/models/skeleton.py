"""A model's parameters without their values."""

from typing import Any

import torch
import transformers

from agentrl.models.pretrained import load_config, takes_images


def model_skeleton(model: str) -> Any:
    """Its parameters have names and shapes, and take no memory."""
    config = load_config(model)
    auto = transformers.AutoModelForImageTextToText if takes_images(config) else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return auto.from_config(config)
