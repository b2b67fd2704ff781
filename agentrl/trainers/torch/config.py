"""The settings of the built-in backend."""

from dataclasses import dataclass

from agentrl.config import SeedConfig, setting
from agentrl.models.config import DeviceConfig
from agentrl.trainers.config import OptimizerConfig


@dataclass(frozen=True, kw_only=True)
class TorchConfig(OptimizerConfig, DeviceConfig, SeedConfig):
    """Which weights are trained, and how memory is traded for time."""

    lora_rank: int = setting(0, "train adapters of this rank, not the weights", at_least=0)
    lora_alpha: float = setting(32.0, "an adapter is scaled by this over its rank", above=0, needs="lora_rank")
    export: str = setting("merged", "the final model", choices=("merged", "adapter"), needs="lora_rank", free=True)
    freeze_layers: int = setting(0, "keep this many of the lowest layers, and the embeddings, as they are", at_least=0)
    activation_checkpointing: bool | None = setting(None, "recompute activations; by default if needed", free=True)
    offload_optimizer: bool | None = setting(None, "keep the optimizer on the host; by default if needed", free=True)
    compile: bool = setting(False, "run the trainer's layers through torch.compile", free=True)
    expert_parallel: int = setting(1, "how many of the ranks split a mixture's experts", at_least=1, free=True)
    train_tensor_parallel: int = setting(1, "how many of the ranks split each matrix", at_least=1, free=True)

    def splits(self) -> dict[str, int]:
        """The settings that split the model among ranks, where they are above 1."""
        sizes = {"expert_parallel": self.expert_parallel, "train_tensor_parallel": self.train_tensor_parallel}
        return {name: size for name, size in sizes.items() if size > 1}
