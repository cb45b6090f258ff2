"""Each contender returns the loss after it has found both gradients, so all of its time counts as the forward's."""

from functools import partial

import torch
from timing import OURS, Case, randn
from torch.nn.functional import kl_div, linear

from primus_kernels import linear_kl_divergence_into

SHAPES = {"target": (8192, 2048, 4096, 128256), "small": (2048, 576, 2048, 49152)}


def divergence(hidden, weight, teacher_hidden, teacher_weight):
    q, p = (
        linear(*each).float().log_softmax(1) for each in ((hidden, weight), (teacher_hidden, teacher_weight))
    )
    return kl_div(q, p, reduction="sum", log_target=True)


def through_autograd(function, *inputs):
    with torch.enable_grad():
        student = [each.detach().requires_grad_() for each in inputs[:2]]
        loss = function(*student, *inputs[2:4])
        torch.autograd.grad(loss, student)
    return loss.detach()


def build(function, tokens, width, teacher_width, vocab):
    pairs = [(randn(tokens, each), randn(vocab, each, std=0.02)) for each in (width, teacher_width)]
    target, total = torch.randint(vocab, (tokens,), device="cuda"), torch.zeros(vocab, width, device="cuda")
    return function, [*(each.detach() for pair in pairs for each in pair), target, total]


def cases():
    functions = {
        OURS: lambda *inputs: linear_kl_divergence_into(*inputs)[0],
        "compiled": partial(through_autograd, torch.compile(divergence)),
        "eager": partial(through_autograd, divergence),
    }
    for size, (tokens, width, teacher_width, vocab) in SHAPES.items():
        contenders = {name: partial(build, function, *SHAPES[size]) for name, function in functions.items()}
        shape, flops = (
            f"{tokens} x {width} and {teacher_width} x {vocab}",
            2 * tokens * vocab * (3 * width + teacher_width),
        )
        yield Case("linear KL divergence", size, shape, contenders, flops=(flops, 0))
