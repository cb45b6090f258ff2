from torch import Tensor


def accumulate(weight_grad: Tensor, grad_output: Tensor, ids: Tensor) -> None:
    weight_grad.index_put_((ids,), grad_output.float(), accumulate=True)
