from functools import partial

from timing import OURS, Case, randn

from primus_kernels import nf4_dequantize, nf4_quantize

SHAPES = {"target": (28672, 4096), "small": (1536, 576), "awkward": (5760, 2880)}


def build(impl, *shape):
    return partial(nf4_dequantize, impl=impl), nf4_quantize(randn(*shape))


def bitsandbytes(*shape):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(randn(*shape).detach(), blocksize=64, quant_type="nf4")
    return partial(dequantize_4bit, quant_state=state), [packed]


def cases():
    for size, (rows, width) in SHAPES.items():
        builders = {
            OURS: partial(build, "auto"),
            "bitsandbytes": bitsandbytes,
            "eager": partial(build, "reference"),
        }
        contenders = {name: partial(builder, rows, width) for name, builder in builders.items()}
        yield Case(
            "NF4 dequantization", size, f"{rows} x {width}", contenders, bytes=(rows * width * 20.25 / 8, 0)
        )
