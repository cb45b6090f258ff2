"""A dense workload on MaxText itself: `maxtext_peer.py VARIANT FILE [overrides]`. `training.py` runs this.

It has cuDNN attention, no recomputation, MaxText's synthetic rows, and the XLA flags of its own H100 scripts.
Tied logits are scaled down, as by default. Unscaled, the softmax is one-hot, and its gradient mostly zeros.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from primus_core import load_experiment

VARIANTS = {
    "scanned": "",
    "unrolled": "scan_layers=false ce_bf16_logits_residual=true",
    "fused": "scan_layers=false fused_mlp=true ce_bf16_logits_residual=true",
}
ENVIRONMENT = {
    "DECOUPLE_GCLOUD": "TRUE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9",
    "XLA_FLAGS": "--xla_gpu_enable_latency_hiding_scheduler=true --xla_gpu_enable_triton_gemm=false "
    + os.environ.get("XLA_FLAGS", ""),
}


def settings(experiment):
    model, train, gpu = experiment.model, experiment.train, experiment.launch.device == "gpu"
    return (
        f"decoder_block=llama2 base_num_decoder_layers={model.num_layers} base_emb_dim={model.hidden_size} "
        f"base_mlp_dim={model.ffn_hidden_size} base_num_query_heads={model.num_heads} head_dim={model.head_dim} "
        f"base_num_kv_heads={model.num_kv_heads} vocab_size={model.vocab_size} "
        f"logits_via_embedding={model.tie_embeddings} enable_dropout=false "
        f"max_target_length={experiment.data.seq_length} steps={train.steps} "
        f"per_device_batch_size={train.micro_batch_size} "
        f"gradient_accumulation_steps={train.global_batch_size // train.micro_batch_size} "
        f"hardware={'gpu' if gpu else 'cpu'} attention={'cudnn_flash_jax' if gpu else 'dot_product'} "
        "remat_policy=none dataset_type=synthetic packing=false run_name=peer log_config=false jax_cache_dir= "
        "enable_checkpointing=false enable_tensorboard=false enable_goodput_recording=false "
        "monitor_goodput=false skip_jax_distributed_system=true"
    ).split()


def main(variant, file, *overrides):
    experiment = load_experiment(file, overrides)
    # Named, so that JAX never looks for a TPU's metadata server.
    os.environ |= ENVIRONMENT | {"JAX_PLATFORMS": "cuda,cpu" if experiment.launch.device == "gpu" else "cpu"}

    import jax
    from maxtext.trainers.pre_train import train
    from maxtext.utils.globals import MAXTEXT_CONFIGS_DIR

    with tempfile.TemporaryDirectory() as scratch:
        files = [f"base_output_directory={scratch}", f"metrics_file={scratch}/metrics"]
        train.main(
            ["", f"{MAXTEXT_CONFIGS_DIR}/base.yml", *settings(experiment), *VARIANTS[variant].split(), *files]
        )
        logged = [json.loads(line) for line in Path(scratch, "metrics").read_text().splitlines()]
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    steps = [
        {"seconds": step["perf/step_time_seconds"], "loss": step["learning/loss"], "peak_memory": peak}
        for step in logged[1:]  # it books the third step's time to the second, which warm-up then covers
    ]
    print(json.dumps(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
