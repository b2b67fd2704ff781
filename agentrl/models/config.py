"""The settings of where a model computes."""

from dataclasses import dataclass

from agentrl.config import Config, setting


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(Config):
    """For the trainer, the embedded engine, teachers and reward models alike."""

    device: str = setting("auto", "cpu, cuda or cuda:N; auto takes a GPU if there is one", free=True)
    dtype: str = setting("auto", "for compute; auto is the fastest", choices=("auto", "float32", "bfloat16"), free=True)
    token_budget: int | None = setting(
        None, "distinct tokens in a pass; by default 8192, on a CPU 1024 (384 in float32)", at_least=1, free=True
    )
    train_vision: bool = setting(False, "train the vision tower and its projection too")
