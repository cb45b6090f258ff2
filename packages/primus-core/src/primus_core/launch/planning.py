"""From an experiment to the plan for running it."""

from pathlib import Path
from typing import TYPE_CHECKING

from primus_core.backends.protocol import Backend
from primus_core.backends.registry import versions
from primus_core.checkpoint.scores import scores_so_far
from primus_core.checkpoint.store import Checkpoint
from primus_core.config.experiment import Experiment
from primus_core.config.layout import lay_out, smallest_world
from primus_core.digests import digest_of
from primus_core.launch.environment import worker_environment
from primus_core.loading.writer import masked, masked_env
from primus_core.patches.patch import decide, unselected
from primus_core.plan import Machine, Plan, PlannedPhase, Request

if TYPE_CHECKING:
    from primus_core.data.batches import Batches
    from primus_core.launch.start import Start


def make_request(
    experiment: Experiment, backend: Backend, machine: Machine, output: Path, resume: Checkpoint | None = None
) -> Request:
    layout = lay_out(experiment, world_size(experiment, machine))
    if experiment.train.offload and machine.device == "cpu":
        raise experiment.error("this needs a GPU", "train.offload")
    return Request(experiment, machine, layout, output, resume, unselected(backend.patches()))


def world_size(experiment: Experiment, machine: Machine) -> int:
    launch = experiment.launch
    if launch.only_rank is None and machine.gpus and (launch.processes or 0) > machine.gpus:
        raise experiment.error(
            f"{launch.processes} processes need as many GPUs, and {machine.gpus} are visible. "
            "Set launch.device to cpu to try a layout without them.",
            "launch.processes",
        )
    fewest = -(-smallest_world(experiment) // launch.nodes)
    return (launch.processes or machine.gpus or fewest) * launch.nodes


def patch_decisions(backend: Backend, request: Request) -> dict[str, str | None]:
    return decide(backend.patches(), request, versions(backend)[backend.packages[1]])


def make_plan(
    experiment: Experiment, backend: Backend, machine: Machine, output: Path
) -> tuple[Plan, dict[str, str], "Start"]:
    """The plan, the workers' variables with their secrets, and what the plan was made from."""
    from primus_core.launch.start import find_start
    from primus_core.launch.teacher import check_teacher

    start = find_start(experiment, output)
    experiment, sources, resume = start.experiment, start.sources, start.resume
    request = make_request(experiment, backend, machine, output, resume)
    translation = backend.plan(request)
    if experiment.distill:
        check_teacher(experiment, sources.tokenizer)
    alone = experiment.launch.only_rank is not None
    processes = (
        1 if alone or translation.start == "host" else request.layout.world_size // experiment.launch.nodes
    )
    env = worker_environment(experiment, machine, processes, translation.env) | translation.forced_env
    plan = Plan(
        backend=backend.name,
        output=output,
        start=translation.start,
        machine=machine,
        layout=request.layout,
        precision=request.precision,
        resume=resume,
        cursor=start.cursor,
        tokens=start.tokens,
        phase=_planned_phase(start),
        grad_norms=start.grad_norms,
        identity=start.identity,
        train_tokens=tuple(source.tokens for source in sources.train),
        eval_tokens=tuple(source.tokens for source in sources.eval),
        eos_token=sources.tokenizer.eos if sources.tokenizer else None,
        patches=patch_decisions(backend, request),
        env=masked_env(experiment, env),
        native=translation.native,
        experiment=masked(experiment),
        notes=(*experiment._notes, *sources.notes, *start.notes, *translation.notes),
    )
    return plan, env, start


def _planned_phase(start: "Start") -> PlannedPhase | None:
    if not start.spans:
        return None
    first, last, tokens = start.spans[0], start.spans[-1], sum(span.tokens for span in start.spans)
    return PlannedPhase(first.number, last.number, last.experiment.train.steps, start.tokens + tokens)


def with_scores(plan: Plan, experiment: Experiment, batches: "Batches") -> Plan:
    settings = experiment.eval
    name = settings.metric.rpartition("/")[0] or None
    judged = [name] if name in batches.eval_rows else list(batches.eval_rows)
    rows = [
        min(settings.steps * experiment.train.global_batch_size, batches.eval_rows[each]) for each in judged
    ]
    held = [Path(each.prefix).name for each in plan.eval_tokens if each.eval_set in judged]
    if None in judged and not experiment.data.eval_files:  # the end of each source, which a phase may change
        held += [each.content or "" for each in plan.train_tokens]
    basis = digest_of([settings.metric, settings.maximized, held, rows, experiment.data.seq_length])[:16]
    scores, notes = scores_so_far(plan.output, experiment, plan.resume, basis)
    notes += ["eval.steps is 0, so eval.patience has no effect"] * bool(
        settings.patience and not settings.steps
    )
    return plan.model_copy(update={"scores": scores, "notes": (*plan.notes, *notes)})
