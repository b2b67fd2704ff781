"""NCCL and CUDA's device meshes, by way of gloo."""

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def install(patch: pytest.MonkeyPatch) -> None:
    start = dist.init_process_group
    make_mesh = DeviceMesh.__init__
    patch.setenv("GLOO_SOCKET_IFNAME", "lo")
    patch.setattr(dist, "init_process_group", lambda backend, device_id=None, **options: start("gloo", **options))
    patch.setattr(DeviceMesh, "__init__", lambda mesh, device_type, *a, **k: make_mesh(mesh, "cpu", *a, **k))
