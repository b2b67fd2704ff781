"""The trainer's end of vLLM's IPC transfer, for a server on the same GPU. This runs where the weights are."""

import asyncio
import base64
import pickle
from typing import Any

import torch

from agentrl.engines.vllm.client import Client
from agentrl.engines.vllm.packing import Pack, as_bytes, contents, packs
from agentrl.models.weights import NamedTensors
from agentrl.private_apis.torch import cuda_ipc_handle


def send(client: Client, tensors: NamedTensors) -> None:
    """Hand a paused server the weights, a pack at a time. It copies each straight from this process's GPU memory."""
    device = torch.device("cuda", torch.cuda.current_device())
    with asyncio.Runner() as runner:
        runner.run(client.post("/init_weight_transfer_engine", {"init_info": {"packed": True}}))
        runner.run(client.post("/start_weight_update"))
        for pack in packs(tensors):
            buffer = as_bytes(pack, device)
            torch.cuda.synchronize(device)  # the server does not wait for our stream
            runner.run(client.post("/update_weights", {"update_info": update_info(pack, buffer)}))
        runner.run(client.post("/finish_weight_update"))
    del buffer
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()


def update_info(pack: Pack, buffer: torch.Tensor) -> dict[str, Any]:
    handles = {str(torch.cuda.get_device_properties(buffer.device).uuid): cuda_ipc_handle(buffer)}
    return contents(pack) | {
        "tensor_sizes": [tensor.nbytes for _, tensor in pack],
        "ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode(),
    }
