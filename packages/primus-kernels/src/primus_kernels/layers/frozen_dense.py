"""A teacher's layers as four matmuls and attention each, where they are as plain as Llama's or Qwen3's."""

from collections.abc import Sequence
from dataclasses import MISSING, fields
from typing import Any

import torch
from torch import Tensor, nn

from primus_kernels._frozen_layer.fp8 import Fp8Weight
from primus_kernels._frozen_layer.hopper import Residual, Weight, has_kernel, rotation_table
from primus_kernels.layers.frozen_weights import Source, on_device
from primus_kernels.layers.host import Host, Scope
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.softmax import CoreAttention


def are_plain(host: Host, specs: Sequence[Any]) -> bool:
    """Whether `DenseLayers` can run them on this rank."""

    def fits(layer: Any) -> bool:
        attention, mlp = layer.mixer, layer.feed_forward
        return (
            (type(attention).__name__, type(mlp).__name__) == ("Attention", "MLP")
            and attention.rotary is not None
            and attention.rotary == specs[0].mixer.rotary
            and 2 * len(attention.rotary.frequencies) == attention.head_dim
            and attention.qk_norm in (None, "rms")
            and _features(layer, attention, attention.rotary, mlp) <= {"window", "qk_norm"}
            and has_kernel(
                host.device, host.dtype, host.hidden_size, mlp.width, attention.head_dim, fp8=host.fp8_weights
            )
        )

    whole = host.tensor.size == host.context.size == 1
    return whole and host.impl != "reference" and not host.zero_centered_norms and all(map(fits, specs))


def _features(*specs: Any) -> set[str]:
    """The fields that are not at their defaults."""
    return {
        field.name
        for spec in specs
        for field in fields(spec)
        if field.default not in (MISSING, getattr(spec, field.name))
    }


class DenseLayers:
    def __init__(self, host: Host, source: Source, specs: Sequence[Any]) -> None:
        self._layers = [_Layer(host, source, number, spec.mixer) for number, spec in enumerate(specs)]
        self._eps = host.norm_eps
        host.report(
            "teacher",
            "fused",
            "its layers are plain, so norms, RoPE and residual adds run inside the matmuls",
        )
        self._frequencies = torch.tensor(specs[0].mixer.rotary.frequencies, device=host.device)

    def __call__(self, embedded: Tensor, batch: MicroBatch) -> Tensor:
        """Overwrites `embedded`. In fine-tuning, the result has only the tokens that are trained."""
        stream = Residual(embedded.flatten(0, 1), self._eps)
        rotation = rotation_table(batch.positions.T.reshape(len(stream.values)), self._frequencies)
        for layer in self._layers:
            mixed = layer.attend(stream, rotation, batch)
            if layer is self._layers[-1] and batch.trained is not None and len(batch.trained):
                mixed, stream = mixed[batch.trained], Residual(stream.values[batch.trained], self._eps)
            layer.finish(stream, mixed)
        return stream.values[:, None]


class _Layer:
    def __init__(self, host: Host, source: Source, number: int, attention: Any) -> None:
        def read(*names: str) -> Tensor:
            return torch.cat(
                [on_device(source(f"model.layers.{number}.{name}.weight"), host) for name in names]
            )

        def matrix(*names: str, norm: str | None = None) -> Weight:
            weight = read(*names).mul_(read(norm)) if norm else read(*names)
            return Fp8Weight.of(weight) if host.fp8_weights else weight

        self._qkv = matrix(*(f"self_attn.{each}_proj" for each in "qkv"), norm="input_layernorm")
        self._gate_up = matrix("mlp.gate_proj", "mlp.up_proj", norm="post_attention_layernorm")
        self._output, self._down = matrix("self_attn.o_proj"), matrix("mlp.down_proj")
        self._qk_gains = read("self_attn.q_norm", "self_attn.k_norm") if attention.qk_norm else None
        self._heads = attention.heads, attention.kv_heads
        shape, scope = (
            (*self._heads, attention.head_dim, attention.head_dim),
            Scope(host, nn.Module().eval(), ""),
        )
        self._core = CoreAttention(scope, shape, attention.scale, attention.window)

    def attend(self, stream: Residual, rotation: Tensor, batch: MicroBatch) -> Tensor:
        heads = stream.normed_qkv(self._qkv, rotation, *self._heads, self._qk_gains)
        q, k, v = (torch.unflatten(each, 0, (-1, len(batch.tokens))) for each in heads)
        return self._core(q, k, v, batch).flatten(0, 1).contiguous()

    def finish(self, stream: Residual, mixed: Tensor) -> None:
        stream.add_linear(mixed, self._output)
        stream.add_linear(stream.normed_swiglu(self._gate_up), self._down)
