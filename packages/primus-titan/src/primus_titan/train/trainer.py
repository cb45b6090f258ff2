"""TorchTitan's `Trainer`, given our model, data, loss and reports through a train spec."""

from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore
from torchtitan.protocols.model_converter import register_model_converter
from torchtitan.protocols.train_spec import TrainSpec, register_train_spec
from torchtitan.train import Trainer

from primus_core.backend import Schedule
from primus_core.training import Run
from primus_titan.config.translate import SPEC
from primus_titan.model.decoder import Decoder, model_args
from primus_titan.model.kernels import KernelConverter
from primus_titan.model.loss import Loss
from primus_titan.model.parallelize import Dims, parallelize
from primus_titan.model.pipeline import TiedEmbedding, pipeline
from primus_titan.model.sums import Sums
from primus_titan.model.weights import fill_first_weights
from primus_titan.train.balancing import Balancing
from primus_titan.train.checkpoints import Checkpoints
from primus_titan.train.data import Loader
from primus_titan.train.evaluation import Evaluation
from primus_titan.train.observer import Observer
from primus_titan.train.optimizer import Optimizers, Rates
from primus_titan.train.profiling import Profiling


def _stays_whole(run: Run, job_config: Any) -> bool:
    parallel = run.experiment.parallel
    sharers = job_config.parallelism.data_parallel_shard_degree * parallel.context
    return (parallel.shard == "optimizer" or sharers == 1) and parallel.pipeline == 1


def _sums_gradients(run: Run, job_config: Any) -> bool:
    """Tensor parallelism works through each linear's hooks, and a compiled layer can keep no state."""
    experiment = run.experiment
    plain = experiment.parallel.tensor == 1 and not job_config.compile.enable
    tuned = experiment.train.kernels != "stock"
    return tuned and plain and run.plan.layout.micro_batches > 1 and _stays_whole(run, job_config)


class PrimusTrainer(Trainer):
    checkpointer: Any

    def __init__(self, job_config: Any, run: Run) -> None:
        self._run, self._observer, self._profiling = run, Observer(run), Profiling(run)
        self._started, self._micro_batch = False, 0
        self._sums = Sums() if _sums_gradients(run, job_config) else None
        register_train_spec(SPEC, self._spec())
        if (kernels := run.experiment.train.kernels) != "stock":
            register_model_converter(partial(KernelConverter, run, kernels, self._sums), SPEC)
        super().__init__(job_config)
        self.loss_fn.stage = self.model_parts[-1]
        self._observer.finish_balancing = Balancing(
            self.model_parts, self.parallel_dims, run.experiment
        ).finish_step
        self.checkpointer = Checkpoints(self.checkpointer, run, lambda: self._observer.stopping)
        fill_first_weights(self.model_parts, run)
        if not run.plan.resume:
            self._tied.share_weights()

    def init_distributed(self) -> Dims:
        run, gpu = self._run, self._run.plan.machine.device == "gpu"
        if not gpu:
            self.device = torch.device("cpu")
        ranks = run.plan.layout.world_size
        # TorchTitan's own start-up knows only env://, whose store listens on every interface.
        store = FileStore(str(run.rendezvous_file), ranks) if run.rendezvous_file else None
        timeout = timedelta(seconds=self.job_config.comm.init_timeout_seconds)
        if store:
            store.set_timeout(timeout)
        # A device mesh gives its groups PyTorch's default, which is ten minutes for NCCL.
        vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
        dist.init_process_group(
            "nccl" if gpu else "gloo",
            store=store,
            rank=run.rank,
            world_size=ranks,
            timeout=timeout,
        )
        return Dims(**asdict(super().init_distributed()))

    def should_continue_training(self) -> bool:
        if not self._started:  # the checkpoint is loaded by now
            self._started = True
            self._observer.start()
        return bool(super().should_continue_training()) and not self._observer.stopping

    def train_step(self, data_iterator: Any) -> None:
        self._micro_batch = 0
        with self._profiling.step(self.step):
            super().train_step(data_iterator)

    def post_dataloading_process(self, input_dict: dict[str, Tensor], labels: Tensor) -> tuple[Any, ...]:
        """TorchTitan would give the positions of packed rows to the first stage alone."""
        tokens, labels, placed, options = super().post_dataloading_process(input_dict, labels)
        return tokens, labels, {}, options | placed

    def forward_backward_step(self, *, global_valid_tokens: Tensor | float, **batch: Any) -> Any:
        self._micro_batch += 1
        self._hold_gradients(self._micro_batch < self.gradient_accumulation_steps)
        # The loss divides itself. In a pipeline TorchTitan would divide what it logs, and not the gradients.
        self.loss_fn.tokens = torch.as_tensor(global_valid_tokens).clamp(min=1)
        with self._profiling.mark("forward_backward"):
            loss = super().forward_backward_step(**batch, global_valid_tokens=1)
        self._tied.collect_gradient()
        return loss

    def close(self) -> None:
        self._profiling.finish()
        super().close()

    def _hold_gradients(self, hold: bool) -> None:
        """Where the weights stay whole anyway, gather and reduce once a step. A pipeline does that itself."""
        if self._sums:
            self._sums.last = not hold
        if _stays_whole(self._run, self.job_config):
            (model,) = self.model_parts
            model.set_requires_gradient_sync(not hold)
            model.set_reshard_after_backward(not hold)

    def _spec(self) -> TrainSpec:
        run, experiment = self._run, self._run.experiment
        done = run.plan.resume.step if run.plan.resume else 0
        return TrainSpec(
            model_cls=partial(Decoder, description=experiment.model, most_segments=run.batches.most_segments),
            model_args={SPEC: model_args(experiment.model)},
            parallelize_fn=parallelize,
            pipelining_fn=partial(pipeline, experiment.parallel.virtual_stages),
            build_optimizers_fn=self._optimizers,
            build_lr_schedulers_fn=lambda optimizers, *_: Rates(optimizers, Schedule.of(experiment), done),
            build_dataloader_fn=partial(Loader, run),
            build_tokenizer_fn=None,
            build_loss_fn=lambda job_config, **_: Loss(experiment, self._sums, job_config),
            build_validator_fn=lambda **_: Evaluation(self, run),
            build_metrics_processor_fn=lambda *_: self._observer,
        )

    def _optimizers(self, parts: list[Decoder], config: Any, dims: Dims) -> Optimizers:
        self._tied = TiedEmbedding(parts, dims)
        optimizers = Optimizers(parts, config, frozen=self._tied.copy)
        optimizers.register_step_post_hook(lambda *_: self._tied.share_weights())
        return optimizers
