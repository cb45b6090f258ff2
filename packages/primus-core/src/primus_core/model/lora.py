"""The tensors of a LoRA adapter, which every engine maps to and from."""

from collections.abc import Iterator, Sequence

from primus_core.model.description import Model
from primus_core.model.tensors import EMBEDDING, OUTPUT, Shapes, layer_shapes

TOKEN_ROWS = {name: name.replace(".weight", ".token_rows") for name in (EMBEDDING, OUTPUT)}
_FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")
# transformers may fuse Mamba's last projection into its scan, so PEFT takes no adapter for it.
_LEFT_OUT = "mixer.out_proj.weight"


def adapter_shapes(model: Model, rank: int, targets: Sequence[str], tokens: Sequence[int] = ()) -> Shapes:
    """`<linear>.lora_A` is [rank, in] and `<linear>.lora_B` is [out, rank]. No targets means all.

    A layer's routed experts are stacked along a new first axis, and their gate and up projection are one.
    `<matrix>.token_rows` takes the place of the rows of `tokens` in the embedding, and in an untied output layer.
    """
    matrices = [EMBEDDING] if model.tie_embeddings else [EMBEDDING, OUTPUT]
    shapes: Shapes = {TOKEN_ROWS[name]: (len(tokens), model.hidden_size) for name in matrices if tokens}
    for layer in range(model.num_layers):
        for name, (*stack, outputs, inputs) in adapted_linears(model, layer, targets).items():
            shapes[f"model.layers.{layer}.{name}.lora_A"] = (*stack, rank, inputs)
            shapes[f"model.layers.{layer}.{name}.lora_B"] = (*stack, outputs, rank)
    return shapes


def adapted_linears(model: Model, layer: int, targets: Sequence[str]) -> Shapes:
    return {
        name: shape for name, called, shape in _linears(model, layer) if not targets or called & set(targets)
    }


def targets_in(model: Model) -> set[str]:
    return {
        target
        for layer in range(model.num_layers)
        for _, called, _ in _linears(model, layer)
        for target in called
    }


def _linears(model: Model, layer: int) -> Iterator[tuple[str, set[str], tuple[int, ...]]]:
    """Each with the targets that select it."""
    for name, shape in layer_shapes(model, layer).items():
        linear = name.removesuffix(".weight")
        block, last = linear.partition(".")[0], linear.rpartition(".")[2]
        if len(shape) == 2 and name != _LEFT_OUT and (block != "mlp" or last in _FEED_FORWARD):
            yield linear, {"mlp" if block == "mlp" else "attention", last}, shape
    if (moe := model.moe) and model.has_experts(layer):
        yield (
            "mlp.experts.gate_up_proj",
            {"experts"},
            (moe.experts, 2 * moe.ffn_hidden_size, model.hidden_size),
        )
        yield "mlp.experts.down_proj", {"experts"}, (moe.experts, model.hidden_size, moe.ffn_hidden_size)
