"""PyTorch's tensors and streams over the stand-in."""

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.reference.accuracy import relative_error

cupy = pytest.importorskip("cupy")


def test_tensors_are_on_the_gpu_and_their_work_is_counted(standin, standin_torch):
    torch, host = standin_torch, np.arange(12, dtype="f4").reshape(3, 4)
    x = torch.from_numpy(host).cuda()
    assert type(x) is torch.Tensor and x.is_cuda and (x.device, x.get_device()) == (torch.device("cuda:0"), 0)
    assert standin.take() == {"mallocs": 1, "uploads": 1, "syncs": 1}
    assert x[1:, 2].data_ptr() == x.data_ptr() + 24 and not standin.take()
    np.testing.assert_array_equal((x.T.contiguous() + 1).to(torch.int32).cpu(), host.T + 1)
    assert x.sum().item() == 66 and x.new_empty(5).is_cuda and torch.empty(0, 2, device="cuda").is_cuda
    np.testing.assert_array_equal(cupy.from_dlpack(x).get(), host)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)


def test_memory_is_reused_only_on_its_stream(standin_torch):
    torch = standin_torch
    address = torch.empty(4, device="cuda").data_ptr()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.empty(4, device="cuda").data_ptr() != address
    assert torch.empty(4, device="cuda").data_ptr() == address


def test_attention_follows_a_side_stream(standin, standin_torch):
    torch = standin_torch
    host = torch.randn((3, 1, 1, 3, 32), generator=torch.manual_seed(0)).half()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert torch._C._cuda_getCurrentRawStream(0) == torch.cuda.current_stream(0).cuda_stream == side.cuda_stream
        out = qgen.attention(*host.cuda())
    assert {launch.stream for launch in standin.launches} == {side.cuda_stream}
    assert out.is_cuda and relative_error(out.cpu(), reference.attention(*host)) < 2e-3


def test_pytorch_has_no_gpu_afterwards(standin):
    torch = pytest.importorskip("torch")
    from tests.standin.torch_tensors import cuda_tensors

    with cuda_tensors(standin):
        torch.ones(3, device="cuda")
    assert not torch.cuda.is_available() and standin.held == 0
    with pytest.raises((RuntimeError, AssertionError)):
        torch.ones(3, device="cuda")
