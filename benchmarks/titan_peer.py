"""A workload on TorchTitan itself, compiled: `titan_peer.py bf16|float8 FILE [overrides]`. `training.py` runs this.

Only the model's shape and the random rows are given to it. The model is its Qwen3, which without head norms is
Llama: TorchTitan's own Llama cannot tie its embeddings, and rotates with complex numbers, which do not compile.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace

import torch
from torchtitan.config import ConfigManager
from torchtitan.models.moe import MoEArgs
from torchtitan.models.qwen3 import Qwen3ModelArgs, get_train_spec
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer

from primus_core import load_experiment

RECIPES = {
    "bf16": "",
    "float8": "--model.converters quantize.linear.float8 --quantize.linear.float8.filter_fqns output",
}


def shape(model):
    dense = Qwen3ModelArgs(
        dim=model.hidden_size,
        n_layers=model.num_layers,
        n_heads=model.num_heads,
        n_kv_heads=model.num_kv_heads,
        head_dim=model.head_dim,
        hidden_dim=model.ffn_hidden_size,
        vocab_size=model.vocab_size,
        qk_norm=model.qk_norm,
        max_seq_len=model.max_positions,
        enable_weight_tying=model.tie_embeddings,
    )
    if not (moe := model.moe):
        return dense
    routing = {"score_func": "softmax", "route_norm": True, "score_before_experts": False}
    experts = MoEArgs(num_experts=moe.experts, num_shared_experts=0, top_k=moe.top_k, **routing)
    return replace(dense, moe_enabled=True, moe_inter_dim=moe.ffn_hidden_size, moe_args=experts)


def random_rows(experiment):
    while True:
        size = (experiment.train.micro_batch_size, experiment.data.seq_length + 1)
        rows = torch.randint(experiment.model.vocab_size, size)
        yield {"input": rows[:, :-1].contiguous()}, rows[:, 1:].contiguous()


def main(recipe, file, *overrides):
    experiment = load_experiment(file, overrides)
    train, steps = experiment.train, []
    given = {"build_tokenizer_fn": None, "build_dataloader_fn": lambda **_: random_rows(experiment)}
    register_train_spec(
        "peer", replace(get_train_spec(), model_args={"peer": shape(experiment.model)}, **given)
    )
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as ending:
        os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        # TorchTitan's own rendezvous would listen on every interface.
        torch.distributed.init_process_group(init_method=f"file://{scratch}/store", rank=0, world_size=1)
        ending.callback(torch.distributed.destroy_process_group)  # also on failure, while its store is there
        flags = (
            f"--model.name peer --model.flavor peer --compile.enable --activation_checkpoint.mode none "
            f"--training.steps {train.steps} --training.seq_len {experiment.data.seq_length} "
            f"--training.global_batch_size {train.global_batch_size} --optimizer.lr {experiment.optimizer.lr} "
            f"--training.local_batch_size {train.micro_batch_size} --metrics.log_freq 1 {RECIPES[recipe]}"
        )
        trainer = Trainer(ConfigManager().parse_args([*flags.split(), "--job.dump_folder", scratch]))

        def record(step, loss, *_, **__):  # it has waited for the GPU to get the loss
            peak = torch.cuda.max_memory_allocated()
            steps.append({"seconds": time.perf_counter() - began, "loss": loss, "peak_memory": peak})

        trainer.metrics_processor.log, batches = record, trainer.batch_generator(trainer.dataloader)
        for trainer.step in range(1, train.steps + 1):
            began = time.perf_counter()
            trainer.train_step(batches)
    print(json.dumps(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
