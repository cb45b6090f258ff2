"""Trying other layouts of an experiment: the fastest that fit, and the smallest change that does."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice, product
from operator import attrgetter
from typing import Any, NamedTuple

from primus_core.backend.protocol import Backend
from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError, PrimusError
from primus_core.model.tensors import count_parameters
from primus_core.projection.engines import engine_of, ways_to_split
from primus_core.projection.hardware import GIB, Hardware
from primus_core.projection.job import Job
from primus_core.projection.memory import fits
from primus_core.projection.performance import estimate_step, project_step

# By dotted key. None unsets one of the engine's own.
type Changes = dict[str, Any]

_ALSO_SIMULATED = 5  # layouts beyond those that the estimate puts first
_MOST_STAGES = 64
_FEWEST_TOKENS = 4096  # of a row on one context rank
_STATE_BYTES = 16  # for each parameter, at least, on any layout


class Found(NamedTuple):
    job: Job
    changes: Changes
    """What differs from the experiment as it was given."""

    @property
    def overrides(self) -> list[str]:
        return [
            f"{key}={'null' if value is None else str(value).lower()}" for key, value in self.changes.items()
        ]


def changed(experiment: Experiment, changes: Changes) -> Experiment:
    """A copy with other values under `parallel`, `train`, `launch` or the engine's section."""
    sections: dict[str, Changes] = {}
    for key, value in changes.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    own = sections.pop(experiment.backend, None)
    copy = experiment.model_copy(
        update={name: getattr(experiment, name).model_copy(update=each) for name, each in sections.items()}
    )
    if own:
        kept = {key: value for key, value in (experiment.native | own).items() if value is not None}
        copy._engines = experiment._engines | {experiment.backend: kept}
    return copy


def launch_size(experiment: Experiment, gpus: int, hardware: Hardware) -> Changes:
    each = min(gpus, hardware.gpus_per_node)
    size = {"launch.nodes": gpus // each, "launch.processes": each}
    return {key: value for key, value in size.items() if _value(experiment, key) != value}


@dataclass(frozen=True)
class Space:
    """The layouts of an experiment on a number of GPUs."""

    experiment: Experiment
    gpus: int
    hardware: Hardware
    backend: Backend

    def fastest(self, count: int) -> list[tuple[Found, float]]:
        """Those that fit and that the backend accepts, with their step times. The command line's keys stay."""
        fixed = {key for key in self.experiment._history if self.experiment.origin(key) == "command line"}
        axes = [[each for each in axis if not fixed & each.keys()] or [{}] for axis in self._axes()]
        shortlist = islice(self._usable(product(*axes)), count + _ALSO_SIMULATED)
        timed = [(found, project_step(found.job).total) for found in shortlist]
        return sorted(timed, key=lambda each: each[1])[:count]

    def nearest(self, most: int) -> Found | None:
        """Of those that fit with the fewest choices changed, up to `most`, the fastest."""
        if not self.may_fit:
            return None
        axes = [[each for each in axis if each] for axis in self._axes()]
        for count in range(most + 1):
            choices = (choice for some in combinations(axes, count) for choice in product(*some))
            if found := next(self._usable(choices), None):
                return found
        return None

    def why_none(self) -> PrimusError:
        """For when `fastest` finds nothing: a setting that the backend refuses on any layout, or the memory."""
        endless = replace(self, hardware=self.hardware.model_copy(update={"memory_gib": 1e9}))
        if endless.nearest(4) is None:
            try:
                Job.of(self.experiment, self.gpus, self.hardware).check(self.backend)
            except ConfigError as error:
                return ConfigError(
                    f"no layout of this experiment runs on {self.gpus} GPU(s). As it is given:\n{error}"
                )
        state = count_parameters(self.experiment.model) * _STATE_BYTES / GIB
        return PrimusError(
            f"no layout is projected to fit on {self.gpus} x {self.hardware.card}. They have "
            f"{self.gpus * self.hardware.usable_bytes / GIB:,.0f} GiB, and the weights, gradients and optimizer "
            f"alone need {state:,.0f}. Try more --gpus, or fix fewer keys on the command line."
        )

    @property
    def may_fit(self) -> bool:
        return count_parameters(self.experiment.model) * _STATE_BYTES < self.gpus * self.hardware.usable_bytes

    def _usable(self, choices: Iterable[tuple[Changes, ...]]) -> Iterator[Found]:
        """By estimated speed. The backend is asked last, because it is the slowest to answer."""
        fitting: dict[object, tuple[float, Found]] = {}
        for choice in choices:
            changes = {key: value for part in choice for key, value in part.items()}
            try:
                job = Job.of(changed(self.experiment, changes), self.gpus, self.hardware)
                same = job.share, job.schedule, job.stages, job.splits_weights, job.sharers
            except ConfigError:
                continue  # not a layout at all
            if same not in fitting and fits(job):
                fitting[same] = estimate_step(job), Found(job, changes)
        for _, found in sorted(fitting.values(), key=lambda each: each[0]):
            try:
                found.job.check(self.backend)
            except ConfigError:
                continue  # one that this engine cannot run
            yield found

    def _axes(self) -> list[list[Changes]]:
        """For each choice, its values. The experiment's own is `{}`."""
        experiment, model, length = self.experiment, self.experiment.model, self.experiment.data.seq_length
        fsdp, ranks = engine_of(experiment).fsdp, _divisors(self.gpus)
        choices: dict[str, Iterable[Any]] = {
            "parallel.tensor": [
                n for n in ranks if n <= self.hardware.gpus_per_node and model.num_kv_heads % n == 0
            ],
            "parallel.context": [n for n in ranks if n == 1 or length // n >= _FEWEST_TOKENS],
            "parallel.expert": [n for n in ranks if (model.moe.experts if model.moe else 1) % n == 0],
            "parallel.shard": ("auto", "optimizer") if fsdp else ("auto",),
            "train.micro_batch_size": [2**n for n in range(8) if n == 0 or 2**n * length <= 32768],
            "train.recompute": ("none", "selective", "full"),
        }
        axes = [[{key: value} for value in values] for key, values in choices.items()]
        axes.insert(1, list(self._pipelines(ranks)))
        return [[{}, *filter(None, map(self._differences, axis))] for axis in axes]

    def _pipelines(self, divisors: list[int]) -> Iterator[Changes]:
        experiment, engine = self.experiment, engine_of(self.experiment)
        shapes = [(pieces, "1f1b") for pieces in (1, 2, 3, 4, 5, 6, 8)]
        if (
            engine.fsdp
        ):  # only those engines may have zero-bubble schedules, and they split any number of layers
            shapes = [(1, "1f1b"), (2, "1f1b"), (4, "1f1b"), (1, "zb-h1"), (2, "zb-h1"), (2, "zbv")]
        for ranks, (pieces, schedule) in product(divisors, shapes):
            if ranks * pieces > min(experiment.model.num_layers, _MOST_STAGES):
                continue
            if ranks == 1 and (pieces, schedule) != shapes[0]:
                continue
            shape = {
                "parallel.pipeline": ranks,
                "parallel.virtual_stages": pieces,
                "parallel.schedule": schedule,
            }
            for way in ways_to_split(experiment, ranks, pieces):
                yield shape | {f"{experiment.backend}.{key}": way.get(key) for key in engine.split_keys}

    def _differences(self, values: Changes) -> Changes:
        return {key: value for key, value in values.items() if _value(self.experiment, key) != value}


def _value(experiment: Experiment, key: str) -> Any:
    section, _, name = key.partition(".")
    return experiment.native.get(name) if section == experiment.backend else attrgetter(key)(experiment)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
