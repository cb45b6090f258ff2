"""Where MaxText's numbers would differ from what the experiment says."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from primus_core.backend import Schedule
from primus_core.training import rotary_frequencies
from primus_maxtext.patches.hooks import Function
from primus_maxtext.train.observer import OBSERVER


def schedule(original: Function) -> Function:
    def create(config: Any) -> Function:
        rate = Schedule.of(OBSERVER.get().run.experiment)
        # A table, so that the formula stands only in core. The rate is constant past its end.
        last = min(config.steps, rate.end)
        table = np.array([rate(step) for step in range(1, last + 1)], np.float32)

        def lookup(done: int | jax.Array) -> Any:
            return rate(done + 1) if isinstance(done, int) else jnp.take(table, done, mode="clip")

        return lookup

    return create


def unquantized(original: Function) -> Function:
    from maxtext.layers.quantizations import without_qwix_interception

    call: Function = without_qwix_interception(original)
    return call


def timescale(original: property) -> property:
    return property(lambda self: jnp.asarray(1 / _frequencies()))


def frequencies(original: property) -> property:
    return property(lambda self: jnp.asarray(_frequencies()))


def _frequencies() -> Any:
    return np.array(rotary_frequencies(OBSERVER.get().run.experiment.model), np.float32)


def always(original: Function) -> Function:
    return lambda config: True


def balance_loss(original: Function) -> Function:
    def loss(self: Any, scores: jax.Array, token_mask: jax.Array | None = None) -> Any:
        moe = OBSERVER.get().run.experiment.model.moe
        assert moe
        scores = steered = scores.astype(jnp.float32)
        if not self.config.routed_score_func:  # the router then hands over its logits
            scores = jax.nn.softmax(scores) if moe.score == "softmax" else jax.nn.sigmoid(scores)
        elif moe.expert_bias:
            steered = scores + self.gate.bias[...]
        # The experts that were really chosen. MaxText would choose again, with no bias or groups.
        _, chosen = self.deepseek_routing(steered, scores)
        return self.load_balance_loss(chosen, scores / scores.sum(-1, keepdims=True), token_mask=token_mask)

    return loss


def temperature(original: Function) -> Function:
    def attention(**options: Any) -> Any:
        return original(
            **options | {"temperature_tuning_floor_scale": options["config"].chunk_attn_window_size}
        )

    return attention


def tied_output(original: Function) -> Function:
    return lambda hidden, table, *_: jnp.einsum("...e,ve->...v", hidden, table)


def accumulation(original: Function) -> Function:
    def accumulate(loss: Function, config: Any, *rest: Any) -> Any:
        # In that function, the switch does nothing but cast the weights and their gradients.
        return original(loss, config.replace(shard_optimizer_over_data=False), *rest)

    return accumulate
