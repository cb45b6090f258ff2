from functools import partial

from timing import OURS, Case, randn

from primus_kernels import kimi_delta_attention

# batch, length, heads, head size
SHAPES = {"target": (2, 8192, 32, 128), "small": (1, 1024, 32, 128), "awkward": (3, 5003, 30, 96)}


def fla(q, k, v, a, b, A_log, dt_bias):
    from fla.ops.kda import chunk_kda

    gates = {"A_log": A_log.float(), "dt_bias": dt_bias.float().flatten(), "use_gate_in_kernel": True}
    return chunk_kda(q, k, v, a, b.sigmoid(), use_qk_l2norm_in_kernel=True, **gates)[0]


def build(function, *shape):
    inputs = [*(randn(*shape) for _ in range(4)), randn(*shape[:3]), randn(shape[2]), randn(*shape[2:]) - 4]
    return function, [x.detach().requires_grad_() for x in inputs]


def cases():
    for size, shape in SHAPES.items():
        batch, length, heads, dim = shape
        tensor = 2 * batch * length * heads * dim
        yield Case(
            "Kimi Delta Attention",
            size,
            f"{batch} x {length} tokens, {heads} heads of {dim}",
            {
                name: partial(build, function, *shape)
                for name, function in {OURS: kimi_delta_attention, "fla": fla}.items()
            },
            bytes=(5 * tensor, 9 * tensor),
        )
