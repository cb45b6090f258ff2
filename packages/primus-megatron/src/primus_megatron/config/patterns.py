"""Per-layer patterns such as `[0]*1+[1]*26`. Megatron's own converters would pass them to `eval`."""

import ast
from typing import Any

KEYS = (
    "moe_layer_freq",
    "no_rope_freq",
    "linear_attention_freq",
    "window_attn_skip_freq",
    "csa_compress_ratios",
)
_LONGEST = 4096


def read_pattern(value: Any) -> int | list[int]:
    """A period, or one number for each layer. Raises ValueError."""
    text = f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value).strip()
    if text.isdecimal():
        return int(text)
    problem = ValueError(f"expected a whole number, or a pattern such as [0]*1+[1]*26; got {text!r}")

    def number(node: ast.expr) -> int:
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value <= _LONGEST:
            return node.value
        raise problem

    def items(node: ast.expr) -> list[int]:
        match node:
            case ast.List(elts=elements):
                found = [number(each) for each in elements]
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                found = items(left) + items(right)
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                found = items(left) * number(right)
            case _:
                raise problem
        if len(found) > _LONGEST:
            raise problem
        return found

    try:
        return items(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise problem from None
