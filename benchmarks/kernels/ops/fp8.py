from functools import partial

from timing import OURS, Case, randn
from torch.nn.functional import linear

from primus_kernels import fp8_swiglu_mlp, swiglu
from primus_kernels._fp8.cast import cast

SHAPES = {"target": (16384, 2048, 8192), "small": (2048, 768, 2048), "awkward": (10001, 2880, 2880)}


def bf16(x, gate_up, down):
    return linear(swiglu(linear(x, gate_up)), down)


def mlp(function, tokens, width, ffn):
    return function, [randn(tokens, width), randn(2 * ffn, width, std=0.02), randn(width, ffn, std=0.02)]


def rounding(activate, tokens, ffn):
    def function(x):
        return cast(x, "input", x, True, activate=activate).scale

    return function, [randn(tokens, ffn * (1 + activate)).detach()]


def cases():
    for size, (tokens, width, ffn) in SHAPES.items():
        shape, flops = f"{tokens} x {width}, FFN {ffn}", 6 * tokens * width * ffn
        contenders = {
            OURS: partial(mlp, fp8_swiglu_mlp, tokens, width, ffn),
            "ours in bf16": partial(mlp, bf16, tokens, width, ffn),
        }
        # The floor is worked out from the bf16 rate, which FP8 doubles.
        yield Case("FP8 MLP", size, shape, contenders, flops=(flops / 2, flops))
        for op, activate in (("FP8 cast", False), ("FP8 cast of SwiGLU", True)):
            moved = tokens * ffn * (4 + 2 * activate)
            yield Case(
                op,
                size,
                f"{tokens} x {ffn}",
                {OURS: partial(rounding, activate, tokens, ffn)},
                bytes=(moved, 0),
            )
