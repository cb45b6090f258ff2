"""One host's part in a run: MaxText's own training loop, with our data, weights and observer."""

from contextlib import suppress

import jax
from absl import logging
from maxtext.trainers.pre_train import train as trainer

from primus_core.training import Run
from primus_maxtext.config import kernels
from primus_maxtext.config.experts import grouped_gemm
from primus_maxtext.train.arguments import configure
from primus_maxtext.train.hosts import start_jax
from primus_maxtext.train.observer import OBSERVER, Observer, Stopped


def train(run: Run) -> None:
    logging.set_verbosity(logging.INFO)
    start_jax(run)
    # Without this bound, its cuDNN attention would take a packed row for one sample.
    fused = run.plan.native["attention"] != "dot_product"
    most = run.batches.most_segments if fused else 1
    config = configure(run.plan.native | ({"max_segments_per_seq": most} if most > 1 else {}))
    _report_kernels(run)
    observer = Observer(run, config)
    OBSERVER.set(observer)
    try:
        with suppress(Stopped):  # core sees for itself that steps are missing
            trainer.train_loop(config, recorder=None)
    finally:
        observer.finish_report()
    jax.distributed.shutdown()


def _report_kernels(run: Run) -> None:
    plan = run.plan
    run.kernel("attention", *kernels.attention(run.experiment, plan.machine, plan.precision))
    if run.experiment.model.moe:
        run.kernel("grouped_experts", *grouped_gemm(run.experiment, plan.machine, plan.precision))
    if recipe := plan.native["quantization"]:
        run.kernel("matmul", recipe, f"MaxText's recipe for this run in {plan.precision}")
