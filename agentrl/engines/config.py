"""The settings of generation."""

from dataclasses import dataclass
from pathlib import Path

from agentrl.cluster.config import ClusterConfig
from agentrl.config import Config, setting
from agentrl.errors import ConfigError
from agentrl.models.config import DeviceConfig

ENGINES = tuple(sorted(path.parent.name for path in Path(__file__).parent.glob("*/provider.py")))
"""Every folder here that has a provider."""


@dataclass(frozen=True, kw_only=True)
class VllmLaunchConfig(Config):
    """For the vLLM servers that agentrl starts."""

    vllm_python: str | None = setting(None, "the Python that starts vLLM, if it has its own environment", free=True)
    vllm_args: str | None = setting(None, "more flags for each vLLM server that is started", free=True)
    tensor_parallel: int | None = setting(None, "GPUs for each vLLM; by default the fewest", at_least=1, free=True)
    colocate: bool | None = setting(None, "vLLM and the trainer share GPUs; by default if needed", free=True)


@dataclass(frozen=True, kw_only=True)
class VllmConfig(VllmLaunchConfig):
    """For any vLLM server."""

    vllm_urls: str | None = setting(None, "running vLLM servers to use, with commas between them", free=True)
    weight_transfer: str = setting(
        "auto", "to vLLM; auto is the fastest that works", choices=("auto", "disk", "lora", "nccl", "ipc"), free=True
    )

    @property
    def vllm_settings(self) -> list[str]:
        """The names of those that are given and switched on."""
        return [name for name in self.changed(VllmConfig) if vars(self)[name]]

    @property
    def vllm_servers(self) -> list[str]:
        """The base URL of each running server, without the /v1 that an OpenAI client adds."""
        urls = [] if self.vllm_urls is None else self.vllm_urls.split(",")
        return [url.strip().rstrip("/").removesuffix("/v1") for url in urls]


@dataclass(frozen=True, kw_only=True)
class EngineConfig(VllmConfig, ClusterConfig, DeviceConfig):
    """Which engine generates, and how many replicas it has."""

    engine: str = setting("auto", "auto is vllm on a GPU, if it is installed", choices=("auto", *ENGINES), free=True)
    cache_gb: float | None = setting(None, "for the KV cache; by default 2, or what a GPU has left", above=0, free=True)
    router_replay: bool = setting(True, "train a mixture of experts on the experts that sampled", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine not in ("auto", "vllm") and (unused := self.vllm_settings):
            raise ConfigError(f"{unused[0]} has no effect without engine='vllm'")
        if self.vllm_urls is not None:
            self._check_running_servers()
        if self.engines > 1 and not self.workers:
            raise ConfigError(
                f"engines={self.engines} needs workers: without them there is one engine, in this process"
            )
        if self.colocate and self.weight_transfer == "nccl":
            raise ConfigError(
                "NCCL cannot send to the GPU that it sends from: with colocate, use weight_transfer ipc, disk or lora"
            )

    @property
    def engine_without_plan(self) -> str:
        """Where there is no GPU to plan for, "auto" is vLLM only if one of its settings is given."""
        if self.engine != "auto":
            return self.engine
        return "vllm" if self.vllm_settings else "embedded"

    def _check_running_servers(self) -> None:
        for name in self.changed(EngineConfig):
            if name in ("engines", "cache_gb", *self.changed(VllmLaunchConfig)) and vars(self)[name]:
                raise ConfigError(f"{name} has no effect with vllm_urls, whose servers are already running")
        urls = self.vllm_servers
        if len(set(urls)) < len(urls) or not all(url.startswith(("http://", "https://")) for url in urls):
            raise ConfigError(f"vllm_urls needs distinct http or https URLs, not {self.vllm_urls!r:.200}")
        if len(urls) > 1 and not self.workers:
            raise ConfigError("several vllm_urls need workers: without them there is one engine")
        if self.weight_transfer in ("nccl", "ipc"):
            raise ConfigError(
                f"weight_transfer={self.weight_transfer!r} is for servers that agentrl starts, not for vllm_urls"
            )
