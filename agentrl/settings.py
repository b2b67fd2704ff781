"""Every setting under one roof, as a recipe and the flags have them. Each part of agentrl takes only its own config."""

from dataclasses import dataclass

from agentrl.engines.config import EngineConfig
from agentrl.errors import ConfigError
from agentrl.rollouts.config import EpisodeConfig
from agentrl.runs.config import OutputConfig
from agentrl.trainers.config import AlgorithmConfig, EvalConfig, LoopConfig
from agentrl.trainers.torch.config import TorchConfig


@dataclass(frozen=True, kw_only=True)
class Settings(EngineConfig, OutputConfig, EvalConfig, TorchConfig, AlgorithmConfig, EpisodeConfig, LoopConfig):
    """Making one checks each setting, and refuses those of different parts that contradict each other."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.endpoint and self.engine_without_plan != "embedded":
            raise ConfigError(f"an endpoint does the generating, so it takes no engine={self.engine_without_plan!r}")
        for name, size in self.splits().items():
            if (self.ranks or 0) % size:
                raise ConfigError(f"{name} is {size}, which does not divide the {self.ranks} ranks")
        if self.colocate and self.max_lag:
            raise ConfigError("with colocate, generation and training take turns, so max_lag must be 0")
        if self.colocate and self.overlap:
            raise ConfigError("with colocate, generation and training take turns, so they cannot overlap")
        if self.max_staleness is not None and self.max_staleness < self.max_lag:
            raise ConfigError(f"max_staleness must be at least max_lag, which is {self.max_lag}")
        if self.weight_transfer == "lora" and (not self.lora_rank or self.train_vision):
            raise ConfigError("weight_transfer='lora' needs lora_rank, and a vision tower that is not trained")
