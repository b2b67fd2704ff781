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
    tensor_parallel: int = setting(1, "GPUs for each vLLM server that is started", at_least=1, free=True)
    colocate: bool = setting(False, "vLLM and the trainer take turns on the same GPUs", free=True)


@dataclass(frozen=True, kw_only=True)
class VllmConfig(VllmLaunchConfig):
    """For any vLLM server."""

    vllm_urls: str | None = setting(None, "running vLLM servers to use, with commas between them", free=True)
    weight_transfer: str = setting(
        "auto", "to vLLM; auto is the fastest that works", choices=("auto", "disk", "lora", "nccl", "ipc"), free=True
    )

    @property
    def vllm_servers(self) -> list[str]:
        """The base URL of each running server, without the /v1 that an OpenAI client adds."""
        urls = [] if self.vllm_urls is None else self.vllm_urls.split(",")
        return [url.strip().rstrip("/").removesuffix("/v1") for url in urls]


@dataclass(frozen=True, kw_only=True)
class EngineConfig(VllmConfig, ClusterConfig, DeviceConfig):
    """Which engine generates, and how many replicas it has."""

    engine: str = setting("embedded", "what generates", choices=ENGINES, free=True)
    cache_gb: float | None = setting(None, "for the KV cache; by default 2, or a quarter of a GPU", above=0, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine != "vllm" and (unused := self.changed(VllmConfig)):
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

    def _check_running_servers(self) -> None:
        for name in self.changed(EngineConfig):
            if name in ("engines", "cache_gb", *self.changed(VllmLaunchConfig)):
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
