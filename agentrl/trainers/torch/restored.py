"""Making a whole model of a checkpoint, which holds only what was trained."""

from pathlib import Path

import torch

from agentrl.errors import ConfigError
from agentrl.models.adapters import weight_adapted_by
from agentrl.models.pretrained import load_model
from agentrl.runs.backend_state import read_weights, weight_names
from agentrl.trainers.torch.backend import CRITIC
from agentrl.trainers.torch.export import TrainedModel
from agentrl.trainers.torch.lora import Lora
from agentrl.trainers.torch.offload import Offload
from agentrl.trainers.torch.sharding import Sharding


def export_checkpoint(checkpoint: Path, base: str, folder: Path, *, lora_rank: int, lora_alpha: float) -> None:
    """Write what the run would have exported at that step. The host holds the trained weights, and no GPU is used."""
    names = {name for name in weight_names(checkpoint) if not name.startswith(CRITIC)}
    if not names:
        raise ConfigError(f"{checkpoint} was written by a recipe's own backend, so only that backend can read it")
    model = load_model(base, "auto")  # in their own type, the weights stay mapped from their files
    lora = None
    if lora_rank:
        adapted = set(map(weight_adapted_by, names))
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in adapted)
        lora = Lora(model, lora_rank, lora_alpha, seed=0)
    parameters = dict(model.named_parameters())
    if unknown := names - parameters.keys():
        raise ConfigError(f"{checkpoint} is of another model: {base} has no {min(unknown)}")
    weights = {name: torch.empty(parameters[name].shape, dtype=torch.float32) for name in names}
    read_weights(checkpoint, weights)
    masters: dict[torch.Tensor, torch.Tensor] = {parameters[name]: weights[name] for name in names}
    TrainedModel(model, torch.float32, masters, lora, Sharding(torch.device("cpu")), Offload()).save_model(folder)
