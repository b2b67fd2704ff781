"""The settings of what a run writes."""

from dataclasses import dataclass

from agentrl.config import Config, setting


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Config):
    """What a run keeps in its folder, and where else its metrics go."""

    checkpoint_every: int = setting(25, "steps between checkpoints", at_least=1, free=True)
    keep_checkpoints: int = setting(2, "how many of the newest checkpoints stay", at_least=1, free=True)
    retention_gb: float = setting(
        50.0, "in training, disk for episodes; the oldest go first, with a warning", above=0, free=True
    )
    tensorboard: bool = setting(False, "also write the metrics to DIR/tensorboard", free=True)
    wandb: bool = setting(False, "also send the metrics to Weights & Biases", free=True)
