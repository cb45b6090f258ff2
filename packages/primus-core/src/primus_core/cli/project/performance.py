"""`primus project performance`."""

from argparse import Namespace
from typing import Any

from primus_core.cli.project import output
from primus_core.cli.project.inputs import read_job, read_phases
from primus_core.config.phases import Span
from primus_core.projection.memory import project_memory
from primus_core.projection.performance import host_notes, pipeline_times, project_step
from primus_core.projection.simulator import busy_times
from primus_core.terminal import count, duration


def performance(arguments: Namespace) -> None:
    spans = read_phases(arguments)
    if arguments.phase is None and len(spans) > 1:
        _all_phases(arguments, spans)
        return
    job, backend = read_job(arguments)
    step, steps = project_step(job), spans[(arguments.phase or 1) - 1].steps
    if job.experiment.train.length_key != "train.steps":
        from primus_core.data.length import with_steps

        steps = with_steps(job.experiment).train.steps
    speed, (verdict, sentence) = output.speed_fields(job, step.total), output.judge_fit(job, backend)
    busy = busy_times(job.schedule, pipeline_times(job))
    seconds, tokens = (
        steps * step.total,
        job.experiment.train.tokens or steps * job.experiment.tokens_per_step,
    )
    gpu_hours = seconds * job.layout.world_size / 3600
    ranks = [
        output.bubble_fields(rank, busy[rank], step.pipeline)
        | {"activations_bytes": each.activations, "peak_bytes": each.total}
        for rank, each in enumerate(project_memory(job))
    ]
    if arguments.json:
        parts = {f"{part}_time": seconds for part, seconds in step._asdict().items()}
        output.print_json(
            output.job_fields(job, *host_notes(job))
            | speed
            | parts
            | {"time_to_finish": seconds, "gpu_hours": gpu_hours, "steps": steps, "tokens": tokens}
            | verdict
            | {"ranks": ranks}
        )
        return
    print(
        f"{output.heading(job)}\n\n"
        f"step        {step.total:.4g} s: {step.pipeline:.4g} s forward and backward, "
        f"{duration(step.synchronization)} waiting for data parallelism, {duration(step.optimizer)} optimizer\n"
        f"throughput  {speed['tokens_per_second_per_gpu']:,.0f} tokens/s/GPU, {speed['tflops']:.0f} TFLOP/s/GPU, "
        f"MFU {speed['mfu']:.1%}\n"
        f"to finish   {_days(seconds)} for {steps:,} steps and {count(tokens)} tokens, {gpu_hours:,.1f} GPU-hours\n"
    )
    rows = [
        (
            f"{each['rank']}",
            duration(each["bubble_time"]),
            f"{each['bubble_ratio']:.1%}",
            output.gib(each["activations_bytes"]),
            output.gib(each["peak_bytes"]),
        )
        for each in ranks
    ]
    output.print_numbers(("rank", "bubble", "of the passes", "activations GiB", "peak GiB"), rows)
    output.print_ending([*job.notes(), *host_notes(job)], sentence)


def _all_phases(arguments: Namespace, spans: list[Span]) -> None:
    phases: list[dict[str, Any]] = []
    notes, misfits = ["each phase starts the ranks anew, which is not counted"], []
    for span in spans:
        job, backend = read_job(Namespace(**vars(arguments) | {"phase": span.number}))
        step, (verdict, sentence) = project_step(job).total, output.judge_fit(job, backend)
        seconds = span.steps * step
        length = {"steps": span.steps, "tokens": span.tokens, "time_to_finish": seconds}
        length["gpu_hours"] = seconds * job.layout.world_size / 3600
        phases.append(
            {"phase": span.number}
            | output.job_fields(job)
            | output.speed_fields(job, step)
            | length
            | verdict
        )
        notes += [*job.notes(), *host_notes(job)]
        misfits += [] if verdict["fits"] else [f"Phase {span.number}: {sentence}"]
    notes = list(dict.fromkeys(notes))
    total = {name: sum(each[name] for each in phases) for name in length}
    if arguments.json:
        output.print_json(
            output.subject_fields(job) | total | {"fits": not misfits, "phases": phases, "notes": notes}
        )
        return

    def lengths(each: dict[str, Any]) -> tuple[str, ...]:
        return (
            f"{each['steps']:,}",
            count(each["tokens"]),
            _days(each["time_to_finish"]),
            f"{each['gpu_hours']:,.1f}",
        )

    rows = [
        (
            f"{each['phase']}",
            *lengths(each),
            f"{each['step_time']:.4g} s",
            f"{each['mfu']:.1%}",
            output.gib(each["peak_bytes"]),
        )
        for each in phases
    ]
    about = output.subject_fields(job)
    print(
        f"{about['model']} ({count(about['parameters'])} parameters) on {about['gpus']} x {about['card']}\n"
    )
    header = ("phase", "steps", "tokens", "to finish", "GPU-hours", "step", "MFU", "peak GiB")
    output.print_numbers(header, [*rows, ("all", *lengths(total), "", "", "")])
    output.print_ending(notes, *misfits or ["Every phase fits."])


def _days(seconds: float) -> str:
    days = seconds / 86400
    return f"{days:,.1f} days" if days >= 2 else duration(seconds)
