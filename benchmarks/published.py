"""Projected TFLOP/s against the H100 figures in Megatron-LM's README. Prints the table of docs/projection.md."""

from dataclasses import replace

from primus_core import load_experiment
from primus_core.projection.hardware import load_hardware
from primus_core.projection.job import Job
from primus_core.projection.memory import fits
from primus_core.projection.performance import estimate_step, project_step, rates
from primus_core.projection.search import changed
from primus_core.run.throughput import flops_per_token, mixing_products

# Heads, width, layers, tensor and pipeline ranks, GPUs, global batch, and the published TFLOP/s for each GPU.
ROWS = {
    "1.7B": (16, 2048, 24, 1, 1, 48, 192, 408.8),
    "16B": (48, 6144, 32, 4, 1, 192, 192, 489.1),
    "32B": (56, 7168, 48, 8, 1, 384, 192, 459.6),
    "119B": (80, 10240, 92, 8, 4, 1536, 768, 420.5),
    "314B": (128, 16384, 96, 8, 8, 3072, 1536, 474.4),
}
LENGTH = 4096
# Those runs overlap tensor parallelism's collectives through Transformer Engine. One row fixes by how much.
FITTED = "32B"
SLOW_HOST_MS = 4.4  # what the slower of two hosts took for a layer of Mamba2


def projected(name: str, overlap: float, sizes: tuple[int, ...] = (1, 2, 4), **card: float) -> float:
    """TFLOP/s with causal attention counted in full.

    The README gives no micro-batch or virtual stages, so these are the fastest that fit, of `sizes` rows.
    """
    heads, width, layers, tensor, pipeline, gpus, batch, _ = ROWS[name]
    inner = round(8 * width / 3 / 8) * 8  # a SwiGLU with the weights of GPT's block
    settings = (
        f"model.num_heads={heads} model.num_kv_heads={heads} model.hidden_size={width} model.num_layers={layers} "
        f"model.ffn_hidden_size={inner} model.vocab_size=131072 data.seq_length={LENGTH} parallel.tensor={tensor} "
        f"parallel.pipeline={pipeline} train.global_batch_size={batch}"
    )
    experiment, jobs = load_experiment(None, settings.split(), backend="megatron"), []
    for rows in sizes:
        for pieces in [n for n in range(1, layers) if layers // pipeline % n == 0] if pipeline > 1 else [1]:
            choice = {"train.micro_batch_size": rows, "parallel.virtual_stages": pieces}
            job = Job.of(changed(experiment, choice), gpus, load_hardware("h100").model_copy(update=card))
            if (pieces == 1 or job.layout.micro_batches % pipeline == 0) and fits(job):
                jobs.append(replace(job, engine=replace(job.engine, tensor_overlap=overlap)))
    job = min(jobs, key=estimate_step)
    half, model = rates(job, project_step(job).total).tflops, experiment.model
    return half * (1 + 6 * layers * mixing_products(model, 0, LENGTH) / flops_per_token(model, LENGTH))


def fitted_overlap() -> float:
    return min(
        (n / 10 for n in range(11)), key=lambda share: abs(projected(FITTED, share) - ROWS[FITTED][-1])
    )


def table() -> str:
    overlap = fitted_overlap()
    lines = [
        "| Model | GPUs | Role | Published | Projected | Error | Error with one row at a time and a slow host |",
        "|---|--:|---|--:|--:|--:|--:|",
    ]
    for name, (*_, gpus, _, published) in ROWS.items():
        best, one = projected(name, overlap), projected(name, overlap, (1,), host_layer_ms=SLOW_HOST_MS)
        role = f"fixes the overlap at {overlap:.0%}" if name == FITTED else "held out"
        errors = f"{best / published - 1:+.1%} | {one / published - 1:+.1%}"
        lines.append(f"| {name} | {gpus} | {role} | {published} | {best:.0f} | {errors} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
