"""The trainer's end of vLLM's NCCL transfer. These functions run where the weights are."""

import socket
import threading
from typing import Any

import torch

from agentrl.engines.vllm.packing import as_bytes, contents, packs
from agentrl.engines.vllm.server import LOOPBACK
from agentrl.engines.vllm.weight_updates import NcclGroup
from agentrl.errors import AgentRLError, import_extra
from agentrl.models.process import default_variables
from agentrl.models.weights import NamedTensors
from agentrl.private_apis.vllm import nccl_communicator

SEND_SECONDS = 600
"""A broadcast to a replica that has died would wait for ever."""

_open: list[tuple[NcclGroup, Any]] = []
"""This process's group and communicator, kept from one update to the next."""


def own_address() -> str:
    """On a private Ray, this is loopback."""
    return import_extra("ray", "ray").util.get_node_ip_address()


def describe(tensors: NamedTensors) -> tuple[str, int, dict[str, list[Any]]]:
    """An address at which the servers can meet this process, and what they are to expect."""
    host = own_address()
    with socket.create_server((host, 0)) as listener:
        free_port = listener.getsockname()[1]
    return host, free_port, contents(tensors)


def broadcast(group: NcclGroup, tensors: NamedTensors) -> None:
    stream = torch.cuda.current_stream()
    if not _open or _open[0][0] != group:
        close()
        with default_variables({"NCCL_SOCKET_IFNAME": "lo"} if group.host == LOOPBACK else {}):
            _open.append((group, nccl_communicator(group.rendezvous)))
        # Left to itself, vLLM moves a thread to a stream of its own, which would not wait for later optimizer steps.
        torch.cuda.set_stream(stream)
    communicator = _open[0][1]
    watchdog = threading.Timer(SEND_SECONDS, communicator.destroy)
    watchdog.start()
    try:
        for pack in packs(tensors):
            communicator.broadcast(as_bytes(pack, communicator.device), src=0, stream=stream)
        stream.synchronize()
    finally:
        watchdog.cancel()
    if communicator.disabled:  # such a one sends nothing, without an error
        raise AgentRLError(f"NCCL did not deliver the weights within {SEND_SECONDS} s; try --weight-transfer disk")


def close() -> None:
    while _open:
        _open.pop()[1].destroy()
