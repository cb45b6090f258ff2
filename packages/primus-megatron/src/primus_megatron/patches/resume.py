"""Replacements that let a checkpoint load."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

type Function = Callable[..., Any]

# The experiment decides these, not the checkpoint. Megatron also matches groups by the two rates.
_SETTINGS = ("max_lr", "min_lr", "start_wd", "end_wd", "betas", "eps")


def named_step(original: Function) -> Function:
    def resolve(load_dir: str, *, ckpt_step: int | None = None) -> Any:
        return (ckpt_step, False, "primus.json") if ckpt_step else original(load_dir)

    return resolve


def with_adamw_state(original: Function) -> Function:
    """The distributed optimizer reads torch's AdamW state to learn what to load, before any step made it."""

    def state_dict(self: Any) -> Any:
        if isinstance(self.optimizer, torch.optim.AdamW) and not self.optimizer.state:
            self.init_state_fn(self.optimizer, self.config)
            for state in self.optimizer.state.values():
                state["step"] = torch.tensor(0.0)
        return original(self)

    return state_dict


def with_current_settings(original: Function) -> Function:
    def load_state_dict(self: Any, saved: Any) -> None:
        current = {name: group[name] for group in self.param_groups for name in _SETTINGS if name in group}
        for group in _groups_in(saved):
            group.update({name: value for name, value in current.items() if name in group})
        original(self, saved)
        for wrapper in (each for each in self.chained_optimizers if not hasattr(each, "chained_optimizers")):
            # All tensors get one and the same step counter, which AdamW would advance once for each.
            for state in () if wrapper.is_stub_optimizer else wrapper.optimizer.state.values():
                if "step" in state:
                    state["step"] = state["step"].clone()

    return load_state_dict


def _groups_in(saved: Any) -> Iterator[dict[str, Any]]:
    if isinstance(saved, dict) and "param_groups" in saved:
        yield from saved["param_groups"]
    elif isinstance(saved, dict | list):
        for inner in saved.values() if isinstance(saved, dict) else saved:
            yield from _groups_in(inner)
