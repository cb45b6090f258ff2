"""Where the run enters MaxText's trainer."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from primus_maxtext.model.weights import set_initial_weights, without_draws
from primus_maxtext.train.batches import iterators
from primus_maxtext.train.observer import OBSERVER

type Function = Callable[..., Any]


def batches(original: Function) -> Function:
    return lambda config, mesh: iterators(OBSERVER.get().run, config, mesh)


def unguarded(original: Function) -> Function:
    return lambda config: nullcontext()


def initial_weights(original: Function) -> Function:
    def setup(data: Any, config: Any, mesh: Any, manager: Any, initialize: Function, **options: Any) -> Any:
        run = OBSERVER.get().run
        made = original(data, config, mesh, manager, lambda: without_draws(initialize()), **options)
        if not run.plan.resume:
            set_initial_weights(made[0]["model"], run.experiment, run.initial_weights())
        return made

    return setup


def observed(original: Function) -> Function:
    def iteration(device: dict[str, Any], loop: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        observer = OBSERVER.get()
        observer.before_step(loop["step"] + 1, device, loop)
        metrics = original(device, loop, *args, **kwargs)
        observer.after_step(loop["step"] + 1, metrics, device, loop)
        return metrics

    return iteration


def no_manager(original: Function) -> Function:
    """A manager would resume from the newest folder that it finds, complete or not."""
    return lambda *args: None


def whole_rows(original: Function) -> Function:
    def attend(self: Any, query: Any, key: Any, value: Any, segments: Any, *rest: Any) -> Any:
        # Padding comes last, where a causal mask already hides it from the sample.
        packed = OBSERVER.get().run.batches.most_segments > 1
        return original(self, query, key, value, segments if packed else None, *rest)

    return attend


def gloo_interface(original: Function) -> Function:
    return lambda **options: original(**options, interface=os.environ.get("GLOO_SOCKET_IFNAME"))
