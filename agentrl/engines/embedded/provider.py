"""Starting the embedded engine, in the driver or in actors."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from agentrl.cluster.placement import Places
from agentrl.engines.config import EngineConfig
from agentrl.engines.embedded.engine import EmbeddedEngine
from agentrl.engines.provider import EngineProvider, Loader
from agentrl.models.hardware import ComputeThread, pick_device, pick_dtype
from agentrl.models.layerwise_loading import frozen_twin, load_frozen
from agentrl.models.policy import Policy
from agentrl.models.pretrained import portable_name
from agentrl.models.process import tune_actor
from agentrl.models.routers import expert_count
from agentrl.models.routes import warn_of_no_replay

TRAINING_TOKENS = 100_000
"""Even a short run that trains asks for about this many, prompts included."""


class EmbeddedProvider(EngineProvider):
    @property
    def _config(self) -> EngineConfig:
        """Experts are recorded only for a trainer."""
        return replace(self.spec.config, router_replay=self.spec.trains and self.spec.config.router_replay)

    @property
    def _tokens(self) -> int:
        return TRAINING_TOKENS if self.spec.trains else 0

    async def local_replica(self, compute: ComputeThread, like: Policy | None) -> EmbeddedEngine:
        if like and self.spec.lora_rank:
            like = await compute.run(frozen_twin, like, pick_dtype(like.device, self.spec.config.dtype))
            return await compute.run(_engine, like, self._config, self._tokens, compute)
        return await compute.run(_load, self.spec.model, self._config, self._tokens, compute, like)

    def loaders(self, places: Places, threads: int, folder: Path | None) -> list[Loader]:
        config = replace(self._config, device="auto" if places.on_gpus else "cpu")
        return [partial(_load_in_actor, portable_name(self.spec.model), config, self._tokens, threads)] * config.engines


def _load(model: str, config: EngineConfig, tokens: int, compute: ComputeThread, like: Policy | None) -> EmbeddedEngine:
    device = pick_device(config.device)
    dtype = pick_dtype(device, config.dtype)
    policy = like.copy(dtype) if like else load_frozen(model, device, dtype, train_vision=config.train_vision)
    return _engine(policy, config, tokens, compute)


def _engine(policy: Policy, config: EngineConfig, tokens: int, compute: ComputeThread) -> EmbeddedEngine:
    if not config.router_replay:
        policy.routers = None
    elif not policy.routers and expert_count(policy.model.config) > 1:
        warn_of_no_replay(policy.model.config)
    return EmbeddedEngine(policy, cache_gb=config.cache_gb, compute=compute, expected_tokens=tokens)


async def _load_in_actor(model: str, config: EngineConfig, tokens: int, threads: int) -> EmbeddedEngine:
    tune_actor(pick_device(config.device))
    compute = ComputeThread(threads)
    return await compute.run(_load, model, config, tokens, compute, None)


PROVIDER = EmbeddedProvider
