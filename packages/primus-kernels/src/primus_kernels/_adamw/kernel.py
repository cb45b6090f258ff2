"""With the coefficients worked out on the host in fp64, as `torch.optim.AdamW` does:

m += (g - m) · rate1
v = v · beta2 + g² · rate2
p = p · decay - step_size · m / (√v / correction + eps)
"""

import triton
import triton.language as tl


@triton.jit
def _update(param_ptr, grad_ptr, m_ptr, v_ptr, scale_ptr, model_ptr, coefficients, offsets, mask):
    decay, rate1, beta2, rate2, step_size, correction, eps = coefficients
    grad = tl.load(grad_ptr + offsets, mask=mask)
    m = tl.load(m_ptr + offsets, mask=mask)
    v = tl.load(v_ptr + offsets, mask=mask)
    param = tl.load(param_ptr + offsets, mask=mask)
    if scale_ptr is not None:
        grad *= tl.load(scale_ptr)
    m += (grad - m) * rate1
    v = v * beta2 + grad * grad * rate2
    param = param * decay - step_size * (m / (tl.sqrt_rn(v) / correction + eps))
    tl.store(m_ptr + offsets, m, mask=mask)
    tl.store(v_ptr + offsets, v, mask=mask)
    tl.store(param_ptr + offsets, param, mask=mask)
    if model_ptr is not None:
        tl.store(model_ptr + offsets, param, mask=mask)


@triton.jit(do_not_specialize=["size"])
def adamw_step(
    param_ptr, grad_ptr, m_ptr, v_ptr, scale_ptr, model_ptr, coefficients, size, BLOCK: tl.constexpr
):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    # A mask against an arbitrary size stops loads from being vectorised, so only the last block has one.
    if start + BLOCK <= size:
        _update(param_ptr, grad_ptr, m_ptr, v_ptr, scale_ptr, model_ptr, coefficients, offsets, None)
    else:
        _update(
            param_ptr, grad_ptr, m_ptr, v_ptr, scale_ptr, model_ptr, coefficients, offsets, offsets < size
        )
