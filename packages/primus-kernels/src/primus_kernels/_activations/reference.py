from torch import Tensor
from torch.nn.functional import gelu


def geglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (gelu(gate, approximate="tanh") * up).to(gate_up.dtype)


def squared_relu(x: Tensor) -> Tensor:
    return x.float().relu().square().to(x.dtype)
