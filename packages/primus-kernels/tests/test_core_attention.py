"""PyTorch's own attention kernels, whose arguments differ between its releases."""

from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from primus_kernels.layers.micro_batch import Spans
from primus_kernels.layers.softmax import CoreAttention


def test_the_installed_torch_takes_packed_rows_with_fewer_key_heads():
    """On tensors without data, since that kernel needs a GPU and its checks do not."""
    layer = SimpleNamespace(_packed="flash", _scale=0.25)
    with FakeTensorMode():
        q, k, v = (torch.empty(12, 1, heads, 16, dtype=torch.bfloat16) for heads in (4, 2, 2))
        spans = Spans([5, 7], torch.tensor([0, 5, 12], dtype=torch.int32), 7)
        assert CoreAttention._attend_packed(layer, q, k, v, spans).shape == (12, 1, 64)
