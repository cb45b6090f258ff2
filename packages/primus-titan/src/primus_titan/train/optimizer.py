"""AdamW and its rate, in TorchTitan's containers.

A checkpoint holds the moments and the step and no setting, so a resumed run follows its file.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchtitan.components.lr_scheduler import LRSchedulersContainer
from torchtitan.components.optimizer import OptimizersContainer

from primus_core.backend import Schedule
from primus_kernels import adamw_step
from primus_titan.model.decoder import Decoder
from primus_titan.model.names import stored_tensors


class Optimizers(OptimizersContainer):
    """TorchTitan's own would decay the norms and biases too."""

    def __init__(self, parts: list[Decoder], config: Any, frozen: Tensor | None) -> None:
        named = (each for part in parts for each in stored_tensors([part]).items())
        self.weights = {key: weight for key, weight in named if weight.requires_grad and weight is not frozen}
        weights = list(self.weights.values())
        settings = {
            "lr": 1.0,  # the schedule's factor is then the rate itself
            "betas": (config.beta1, config.beta2),
            "eps": config.eps,
            "weight_decay": config.weight_decay,
            "fused": config.implementation == "fused",
            "foreach": config.implementation == "foreach",
        }
        # The experts' biases have two dimensions only because they are stacked.
        undecayed = {
            name for name, weight in self.weights.items() if weight.ndim == 1 or name.endswith("bias")
        }
        if not parts[0].experiment.optimizer.decay_embeddings:
            undecayed.add("tok_embeddings.weight")
        groups: list[dict[str, Any]] = [
            {"params": [weight for name, weight in self.weights.items() if name not in undecayed]},
            {
                "params": [weight for name, weight in self.weights.items() if name in undecayed],
                "weight_decay": 0.0,
            },
        ]
        narrow = parts[0].experiment.optimizer.moment_dtype == "bf16"
        if narrow:
            settings |= {"fused": False, "foreach": False}
        self._adamw = (partial(_Bf16AdamW, parts[0].host.impl) if narrow else torch.optim.AdamW)(
            groups, **settings
        )
        dtype = torch.bfloat16 if narrow else torch.float32
        for weight in () if parts[0].experiment.eval.only else weights:
            # Made now, so that a checkpoint has tensors to be read into.
            self._adamw.state[weight] = {
                "step": torch.zeros((), device=weight.device if settings["fused"] else "cpu"),
                "exp_avg": torch.zeros_like(weight, dtype=dtype),
                "exp_avg_sq": torch.zeros_like(weight, dtype=dtype),
            }
        self.model_parts, self.optimizers = parts, [self._adamw]
        self._post_init([{"params": weights}], settings)  # as a group, which may be empty

    def state_dict(self) -> dict[str, Tensor]:
        states = {name: self._adamw.state[weight] for name, weight in self.weights.items()}
        return {
            f"state.{name}.{key}": value for name, state in states.items() for key, value in state.items()
        }

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        """The checkpoint has been read straight into the tensors of `state_dict()`."""


class _Bf16AdamW(torch.optim.AdamW):
    """torch's own would round the moments to the nearest, which loses their small changes."""

    def __init__(self, impl: Any, groups: list[dict[str, Any]], **settings: Any) -> None:
        super().__init__(groups, **settings)
        self._impl = impl

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                state["step"] += 1
                adamw_step(
                    *(weight.to_local(), weight.grad.to_local().contiguous()),
                    *(state[name].to_local() for name in ("exp_avg", "exp_avg_sq")),
                    step=int(state["step"]),
                    **{name: group[name] for name in ("lr", "betas", "eps", "weight_decay")},
                    impl=self._impl,
                )


class LRSchedule(LRSchedulersContainer):
    def __init__(self, optimizers: Optimizers, schedule: Schedule, steps_done: int) -> None:
        super().__init__(optimizers, lambda since: schedule(steps_done + since + 1))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
