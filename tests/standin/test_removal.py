import torch

from agentrl.models.hardware import ComputeThread, pick_device
from tests.standin import standin_cuda


def test_the_standin_leaves_nothing_behind():
    def state():
        modes = compute.call(torch._C._len_torch_dispatch_stack), torch._C._len_torch_dispatch_stack()
        return dict(vars(torch.Tensor)), dict(vars(torch.cuda)), torch.zeros, torch.compile, pick_device(), modes

    compute = ComputeThread()
    before = state()
    with standin_cuda():
        assert compute.call(lambda: torch.zeros(2, device=pick_device()).add(1)).is_cuda
    assert state() == before
