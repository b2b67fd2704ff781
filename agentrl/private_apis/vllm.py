"""The trainer's end of vLLM's weight transfer."""

from typing import Any

from agentrl.errors import import_extra


def nccl_communicator(rendezvous: dict[str, Any]) -> Any:
    """Join the servers' NCCL group as rank 0. This moves the calling thread to a new CUDA stream."""
    return import_extra("vllm.distributed.weight_transfer.nccl_common", "vllm").trainer_init(rendezvous)
