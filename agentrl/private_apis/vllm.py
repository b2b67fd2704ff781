"""The trainer's end of vLLM's weight transfer, and what a server needs to take a mixture's weights on a CPU."""

from pathlib import Path
from typing import Any

from agentrl.errors import import_extra

REPACKING_FOLDER = str(Path(__file__).with_name("in_vllm"))
"""It goes on the server's path, since its environment may not have agentrl."""
REPACKING_CLASS = "agentrl_repacking.Repacking"


def nccl_communicator(rendezvous: dict[str, Any]) -> Any:
    """Join the servers' NCCL group as rank 0. This moves the calling thread to a new CUDA stream."""
    return import_extra("vllm.distributed.weight_transfer.nccl_common", "vllm").trainer_init(rendezvous)
