"""`primus project performance`."""

from argparse import Namespace

from primus_core.cli.project import output
from primus_core.cli.project.inputs import read_job
from primus_core.projection.memory import project_memory
from primus_core.projection.performance import host_notes, pipeline_times, project_step
from primus_core.projection.simulator import busy_times
from primus_core.terminal import count, duration


def performance(arguments: Namespace) -> None:
    job, backend = read_job(arguments)
    step, steps = project_step(job), job.experiment.train.steps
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


def _days(seconds: float) -> str:
    days = seconds / 86400
    return f"{days:,.1f} days" if days >= 2 else duration(seconds)
