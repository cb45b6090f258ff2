"""Bytes that one micro-batch keeps for the backward pass, tensor by tensor as the tuned layers keep them."""

from functools import lru_cache

from primus_core.model.lora import adapted_linears
from primus_core.model.parts import DeltaNet, Experts, LatentAttention, Mamba
from primus_core.model.tensors import layer_shapes
from primus_core.projection.layers import Share, Stage

_FP32 = 4
_INDEX = 4
_ID = 8
# Linears that are one weight, whose adapters are copied into one pair of matrices for each pass.
_JOINED = (
    (".q_proj", ".k_proj", ".v_proj"),
    (".gate_proj", ".up_proj"),
    ("proj_qkv", "proj_z", "proj_b", "proj_a"),
)


@lru_cache(maxsize=16384)
def stage_activations(share: Share, stage: Stage) -> int:
    full = share.recompute == "full"
    kept = sum(count * (share.stream if full else layer_activations(share, n)) for n, count in stage.layers)
    kept += share.tokens * _ID * (1 + stage.first)  # the positions, and the tokens themselves
    if stage.last:
        # The final norm's input, and the gradient that the fused loss has already worked out.
        kept += share.stream + share.tokens * share.model.hidden_size * share.element
    return kept


@lru_cache(maxsize=8192)
def layer_activations(share: Share, layer: int) -> int:
    """Under full recompute, what the layer keeps while it is run again."""
    return sum(block_activations(share, layer))


def block_activations(share: Share, layer: int) -> tuple[int, int]:
    """Of the mixer, and of the feed-forward block. Each also keeps its norm's input and output."""
    model = share.model
    if model.delta_net and model.mixer(layer) == "delta_net":
        mixer = _delta_net(share, model.delta_net)
    elif model.mamba and model.mixer(layer) == "mamba":
        mixer = _mamba(share, model.mamba)
    elif model.latent_attention:
        mixer = _latent_attention(share, model.latent_attention)
    else:
        mixer = _attention(share, layer)
    if model.moe and model.has_experts(layer):
        block = _experts(share, model.moe)
    else:
        block = _swiglu(share, model.ffn_hidden_size)
    if share.lora:
        mixer += _adapters(share, layer, in_block=False)
        block += _adapters(share, layer, in_block=True)
    elif share.fp8:  # under LoRA the adapters still keep their inputs, and the frozen linears none
        mixer += _fp8_mixer(share, layer)
        block += _fp8_block(share, layer)
    return mixer + 2 * share.stream, block and block + 2 * share.stream


def _adapters(share: Share, layer: int, in_block: bool) -> int:
    """Each keeps its inner product, and the first in a block keeps its input gathered. Dropout adds a mask."""
    assert share.lora
    linears = adapted_linears(share.model, layer, ())
    own = {name: shape for name, shape in linears.items() if name.startswith("mlp.") == in_block}
    kept = 0
    for name, (*stack, _, inputs) in own.items():
        rows = share.routed_rows if stack else share.tokens
        kept += rows * share.lora.rank * share.element
        if share.lora.dropout and not name.endswith(("k_proj", "v_proj", ".up_proj")):
            kept += rows * inputs
    for group in _JOINED:
        shapes = [shape for name, shape in own.items() if name.endswith(group)]
        if len(shapes) > 1:
            outputs = sum(shape[0] for shape in shapes) // share.tensor
            kept += len(shapes) * share.lora.rank * (shapes[0][1] + outputs) * share.element
    gathered = share.tokens * share.model.hidden_size * share.element - share.stream
    return kept + (gathered if own else 0)


def _fp8_mixer(share: Share, layer: int) -> int:
    """An FP8 linear keeps its input in one byte, gathered, and the two-byte one goes unless another op keeps it."""
    model, tokens = share.model, share.tokens
    entering = tokens * model.hidden_size - share.stream
    if model.mixer(layer) in ("delta_net", "mamba"):
        inner = next(shape[1] for name, shape in layer_shapes(model, layer).items() if "out_proj" in name)
        return entering + tokens * inner * (1 if share.recompute == "selective" else -1)
    if latent := model.latent_attention:
        ranks = (latent.q_rank or 0) + latent.kv_rank
        leaving = model.num_heads * latent.value_dim // share.tensor
        return (
            tokens * (ranks + leaving + (0 if latent.q_rank else model.hidden_size))
            - 2 * share.own_tokens * ranks
        )
    leaving = tokens * model.num_heads * model.head_dim // share.tensor
    return entering + (tokens * model.hidden_size - leaving if model.attention_gate else leaving)


def _fp8_block(share: Share, layer: int) -> int:
    model = share.model
    moe = model.moe if model.has_experts(layer) else None
    if not (inner := moe.shared_ffn_hidden_size if moe else model.ffn_hidden_size):
        return 0
    activation = 0 if share.recompute == "selective" else share.tokens * inner // share.tensor
    return share.tokens * model.hidden_size - (0 if moe else share.stream) - activation


def _attention(share: Share, layer: int) -> int:
    model, mixer = share.model, share.model.mixer(layer)
    queries, keys = model.num_heads * model.head_dim, 2 * model.num_kv_heads * model.head_dim
    width = 2 * queries + keys * share.context  # the queries, the output, and the whole row's keys and values
    if model.qk_norm or (model.qk_l2_norm and mixer != "unrotated"):
        width += queries + keys  # as they were before the norm
    if share.context > 1 or (mixer == "chunked" and (model.window or 0) < share.length):
        width += queries  # a copy of the output
    if model.attention_gate:
        width += 2 * queries
    return share.tokens * (width * share.element + model.num_heads * _FP32) // share.tensor


def _latent_attention(share: Share, latent: LatentAttention) -> int:
    model = share.model
    latents = 2 * (latent.q_rank or 0) + 2 * latent.kv_rank + latent.rope_dim
    key, value = model.head_dim + latent.rope_dim, latent.value_dim
    # The values are a view of the projection that also holds the keys' unrotated part.
    head = 2 * key + (model.head_dim + value) + value
    if share.context > 1:
        head = key + (key + value) * share.context + 2 * value
    heads = share.tokens * model.num_heads // share.tensor
    return share.own_tokens * latents * share.element + heads * (head * share.element + _FP32)


def _recurrence(share: Share, heads: int, matrices: int) -> int:
    """The gates, and each chunk's square matrices."""
    chunk = 64 if share.element == 2 else 16
    padded = share.rows * -(-share.length // chunk) * chunk
    return padded * heads * (2 * _FP32 + matrices * chunk * share.element)


def _delta_net(share: Share, net: DeltaNet) -> int:
    keys, values = 2 * net.key_heads * net.key_dim, net.value_heads * net.value_dim
    width = (keys + 2 * values + 2 * net.value_heads) + values  # the projection, and the rule's output
    if share.recompute != "selective":
        # The rule's inputs, with a query and key for each value head, and the gated norm's output.
        width += (2 * net.value_heads * net.key_dim + values) + values
    return (share.tokens * width * share.element + _recurrence(share, net.value_heads, 2)) // share.tensor


def _mamba(share: Share, mamba: Mamba) -> int:
    inner = mamba.expand * share.model.hidden_size
    heads, convolved = inner // mamba.head_dim, inner + 2 * mamba.groups * mamba.state_dim
    width = (inner + convolved + heads) + convolved + inner  # the projection, convolution and scan
    if share.recompute != "selective":
        width += inner  # the gated norm's output
    return (share.tokens * width * share.element + _recurrence(share, heads, 1)) // share.tensor


def _swiglu(share: Share, inner: int) -> int:
    # An adapter makes the activation again, unless it keeps a dropped copy.
    remade = not share.lora.dropout if share.lora else share.recompute == "selective"
    tensors = 2 if remade else 3
    return share.tokens * tensors * inner * share.element // share.tensor


def _experts(share: Share, moe: Experts) -> int:
    hidden = share.model.hidden_size
    # With a clamp the activation is plain PyTorch, which keeps each of its steps.
    tensors = 7 if moe.swiglu_limit else 3
    row = (2 * hidden + tensors * moe.ffn_hidden_size // share.expert_split) * share.element
    row += 2 * _ID * moe.linear_bias  # whose biases to add
    routing = share.own_tokens * (moe.experts * _FP32 + moe.top_k * (_FP32 + _INDEX + _ID))
    shared = _swiglu(share, moe.shared_ffn_hidden_size) + moe.shared_gate * share.stream
    return share.routed_rows * row + routing + shared
