"""NCCL and CUDA's device meshes, by way of gloo."""

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def install(patch: pytest.MonkeyPatch) -> None:
    start = dist.init_process_group
    make_mesh = DeviceMesh.__init__

    def on_the_cpu(mesh, device_type, *arguments, **options):
        with patch.context() as inner:
            inner.setattr("torch.cuda.is_available", lambda: False)  # or it adds NCCL to gloo's groups
            make_mesh(mesh, "cpu", *arguments, **options)

    patch.setenv("GLOO_SOCKET_IFNAME", "lo")
    patch.setattr(dist, "init_process_group", lambda backend, device_id=None, **options: start("gloo", **options))
    patch.setattr(DeviceMesh, "__init__", on_the_cpu)
