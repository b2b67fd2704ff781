"""The settings of what runs on Ray."""

from dataclasses import dataclass

from agentrl.config import Config, setting


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(Config):
    """How many actors of each kind a run has."""

    workers: int = setting(0, "Ray actors that run episodes; 0 runs them in this process", at_least=0, free=True)
    engines: int = setting(1, "engine replicas, when there are workers", at_least=1, free=True)
    ranks: int | None = setting(
        None, "Ray actors that train, under FSDP2; by default none, if one GPU is enough", at_least=0, free=True
    )
    shards: int = setting(0, "Ray actors that hold the store; 0 picks the fewest that work", at_least=0, free=True)
    ray_address: str | None = setting(None, "a Ray cluster to join, in place of a private local one", free=True)
