"""Replacements that let a checkpoint be saved and loaded."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.training import get_args

type Function = Callable[..., Any]

# The experiment decides these, not the checkpoint. Megatron also matches groups by the two rates.
_SETTINGS = ("max_lr", "min_lr", "start_wd", "end_wd", "betas", "eps")


def named_step(original: Function) -> Function:
    def resolve(load_dir: str, *, ckpt_step: int | None = None) -> Any:
        return (ckpt_step, False, "primus.json") if ckpt_step else original(load_dir)

    return resolve


def named_folder(original: Function) -> Function:
    """`load` is the checkpoint itself, which its user may have given another name."""

    def name(folder: str, *args: Any, **options: Any) -> Any:
        itself = folder == get_args().load and options.get("return_base_dir")
        return folder if itself else original(folder, *args, **options)

    return name


def with_adamw_state(original: Function) -> Function:
    """The distributed optimizer takes its step from the state of torch's AdamW, also where there is none."""

    def state_dict(self: Any) -> Any:
        inner = self.optimizer
        if not isinstance(inner, torch.optim.AdamW) or inner.state:
            return original(self)
        if any(group["params"] for group in inner.param_groups):  # about to load, before any step
            self.init_state_fn(inner, self.config)
            for state in inner.state.values():
                state["step"] = torch.tensor(0.0)
            return original(self)
        # A stage with no experts, or no adapters, has counted no steps.
        stand_in: Any = "no parameter"
        inner.state[stand_in] = {"step": torch.tensor(0.0)}
        try:
            return original(self)
        finally:
            inner.state.clear()

    return state_dict


def with_current_settings(original: Function) -> Function:
    def load_state_dict(self: Any, saved: Any) -> None:
        current = {name: group[name] for group in self.param_groups for name in _SETTINGS if name in group}
        for group in _groups_in(saved):
            group.update({name: value for name, value in current.items() if name in group})
            if group.get("step") == 0:  # only the first rank's count is saved, and it had no parameter
                group["step"] = float(get_args().ckpt_step)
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
