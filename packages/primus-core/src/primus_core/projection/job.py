"""An experiment placed on some hardware: the input of every projection."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from primus_core.backends.protocol import Backend
from primus_core.backends.registry import engine_traits
from primus_core.backends.traits import EngineTraits
from primus_core.config.experiment import Experiment
from primus_core.config.layout import Layout, lay_out
from primus_core.errors import ConfigError
from primus_core.hardware import GIB, Hardware
from primus_core.model.description import Model
from primus_core.plan import Machine, Request
from primus_core.projection.layers import Parameters, Share, Stage, cut_stages, share_of, trained_parameters
from primus_core.projection.roofline import Pace
from primus_core.projection.schedules import PipelineSchedule
from primus_core.projection.tower import Tower, find_tower


@cache
def _teacher_model(source: str) -> Model:
    from primus_core.model.teacher import teacher_model

    return teacher_model(source)


@dataclass(frozen=True)
class ProjectedJob:
    experiment: Experiment
    layout: Layout
    hardware: Hardware
    engine: EngineTraits
    pace: Pace | None = None
    """From `--measure`."""

    @classmethod
    def of(cls, experiment: Experiment, gpus: int, hardware: Hardware) -> "ProjectedJob":
        """Raises ConfigError for a layout that no engine can run."""
        return cls(experiment, lay_out(experiment, gpus), hardware, engine_traits(experiment.backend))

    def check(self, backend: Backend) -> None:
        """Raises ConfigError where `train` would refuse."""
        card, gpus = self.hardware, min(self.hardware.gpus_per_node, self.layout.world_size)
        machine = Machine("gpu", card.vendor, card.card, gpus, round(card.memory_gib * GIB))
        for key, share in {"train.precision": self.share, "distill.teacher_precision": self.teacher}.items():
            if share and share.fp8 and not card.fp8_tflops:
                raise self.experiment.error(f"{card.card} has no FP8, or its file no fp8_tflops", key)
        if self.teacher and self.teacher.fp8 and machine.is_gfx942:
            problem = (
                f"{card.card} has only the FNUZ formats of FP8, and a teacher needs OCP's. Leave it out."
            )
            raise self.experiment.error(problem, "distill.teacher_precision")
        backend.plan(Request(self.experiment, machine, self.layout, Path("runs")))

    def problem(self) -> str | None:
        """Why the pipeline cannot be modelled, if an engine's own settings take it beyond the schedules here."""
        try:
            _ = self.ranks
        except ConfigError as error:
            return str(error)
        return None

    @cached_property
    def share(self) -> Share:
        experiment, parallel = self.experiment, self.experiment.parallel
        hopper = self.hardware.hopper_kernels and self.engine.tuned_layers
        hopper = hopper and experiment.train.kernels in ("auto", "triton")
        own_experts = hopper and experiment.train.precision != "fp32" and self.layout.world_size == 1
        capturable = own_experts or not experiment.model.moe
        return share_of(
            experiment.model,
            self.layout.micro_batch_size,
            experiment.data.seq_length,
            4 if experiment.train.precision == "fp32" else 2,
            parallel.tensor,
            parallel.context,
            parallel.expert,
            parallel.tensor > 1 and experiment.native.get(self.engine.sequence_parallel_key, True),
            self.engine.splits_experts or (parallel.expert_tensor or 1) > 1,
            experiment.train.recompute,
            experiment.train.precision == "fp8",
            experiment.lora,
            self.engine.tuned_layers,
            capturable and self.engine.replays_graphs(experiment, self.layout.micro_batch_size),
            parallel.overlap_tensor,
            parallel.overlap_expert,
            hopper,
            self.layout.micro_batches if self.engine.batches_expert_grads(experiment) else 1,
        )

    @cached_property
    def launches_kernels(self) -> bool:
        """Whether Python does so for each layer."""
        return self.engine.eager and not self.share.cuda_graphs

    @cached_property
    def teacher(self) -> Share | None:
        """In distillation. It holds all of its experts."""
        if not (distill := self.experiment.distill):
            return None
        own = {"expert": 1, "splits_experts": False, "recompute": "none", "lora": None}
        own["fp8"] = distill.teacher_precision == "fp8"
        return share_of(**vars(self.share) | own | {"model": _teacher_model(distill.teacher)})

    @cached_property
    def tower(self) -> Tower | None:
        """In a run with images. The first stage has it whole."""
        return found if isinstance(found := find_tower(self.experiment), Tower) else None

    def trained_parameters(self, stages: tuple[Stage, ...]) -> Parameters:
        dense, experts = trained_parameters(self.share, stages)
        tower = self.tower.parameters * self.tower.trains if self.tower and stages[0].first else 0
        return Parameters(dense + tower, experts)

    @cached_property
    def schedule(self) -> PipelineSchedule:
        parallel = self.experiment.parallel
        interleaved = parallel.schedule == "1f1b" and parallel.virtual_stages > 1
        name = "interleaved" if interleaved else parallel.schedule
        return PipelineSchedule(name, parallel.pipeline, parallel.virtual_stages, self.layout.micro_batches)

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        experiment, counts = self.experiment, self.engine.partition(self.experiment)
        layers, stages = (
            experiment.model.num_layers,
            experiment.parallel.pipeline * experiment.parallel.virtual_stages,
        )
        if len(counts) != stages or sum(counts) != layers or min(counts) < 0:
            keys = [
                f"{experiment.backend}.{key}"
                for key in self.engine.partition_keys
                if experiment.native.get(key)
            ]
            problem = f"this does not partition {layers} layers into {stages} stage(s). It gives {counts}."
            raise experiment.error(problem, *keys, "parallel.pipeline")
        return cut_stages(experiment.model, tuple(counts))

    @cached_property
    def ranks(self) -> list[tuple[Stage, ...]]:
        """The stages of each pipeline rank."""
        stages, schedule = self.stages, self.schedule
        return [tuple(stages[n] for n in schedule.stages(rank)) for rank in range(schedule.ranks)]

    @cached_property
    def replicas(self) -> tuple[int, int]:
        """Ranks that hold the same dense weights, and the same experts."""
        share = self.share
        dense = self.layout.data_parallel * share.context
        return dense, dense * share.tensor // (share.expert * share.expert_split)

    @cached_property
    def shard_sizes(self) -> tuple[int, int]:
        """Of those, the ranks that split one copy of the optimizer's state."""
        parallel, ranks = self.experiment.parallel, self.layout.data_parallel
        if parallel.shard == "none":  # FSDP still shards whole experts over the tensor ranks
            return 1, max(
                self.replicas[1] // ranks, 1
            ) if self.engine.fsdp and not self.share.splits_experts else 1
        copies = ranks // (parallel.shard_ranks or ranks)
        return self.replicas[0] // copies, max(self.replicas[1] // copies, 1)

    @cached_property
    def state_bytes(self) -> tuple[int, int]:
        """For each parameter: of its gradient, and of Adam's two moments."""
        optimizer = self.experiment.optimizer
        gradient = self.share.element if optimizer.gradient_dtype == "bf16" else 4
        return gradient, 4 if optimizer.moment_dtype == "bf16" else 8

    @cached_property
    def splits_weights(self) -> bool:
        """A pipeline keeps its stages' weights whole through a step."""
        parallel = self.experiment.parallel
        asked = parallel.shard == "weights" or (parallel.shard == "auto" and self.engine.fsdp)
        return asked and parallel.pipeline == 1 and self.shard_sizes[0] > 1

    def notes(self) -> list[str]:
        """What the projection of this job assumes or leaves out."""
        experiment, notes = self.experiment, []
        if not self.engine.activations_checked:
            notes.append(f"activations were checked on Megatron, and {experiment.backend}'s may differ")
        if self.pace:
            notes.append(
                f"measured on {self.hardware.card}: the layers take {self.pace.layers:.3g} times the roofline's time, "
                f"and the embedding and loss {self.pace.ends:.3g} times"
            )
        if experiment.lora and experiment.lora.targets:
            notes.append("activations and times are those with an adapter on every linear, an upper bound")
        untimed = {
            "the reference's pass before the first step": experiment.objective.reference,
            "the teacher's forward pass": experiment.distill,
            "dequantizing": experiment.lora and experiment.lora.quantize,
        }
        notes += [f"times leave out {what}" for what, asked in untimed.items() if asked]
        if self.tower:
            notes.append(self.tower.note(self.share.length))
        elif problem := find_tower(experiment):
            notes.append(f"a vision tower is left out, as the data cannot be read: {problem}")
        if experiment.model.moe:
            notes.append("the experts' load is taken to be even; an uneven one needs more memory and time")
        if experiment.parallel.overlap_tensor or experiment.parallel.overlap_expert:
            notes.append("overlapped collectives are taken not to slow the matmuls beside them")
        read = {*self.engine.partition_keys, self.engine.sequence_parallel_key, *self.engine.other_keys}
        if unread := sorted(set(experiment.native) - read):
            notes.append(f"the projection takes no account of {', '.join(unread)}")
        return notes
