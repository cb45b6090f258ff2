"""A workload on Megatron with Transformer Engine: `megatron_peer.py RECIPE FILE [overrides] [--flags]`.

`training.py` runs this. Megatron's own `pretrain()` builds and trains its own model, and is given only the shape
and random rows. Words from the first `--flag` on go to its parser.
"""

import json
import os
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import takewhile
from types import ModuleType

import torch

from primus_core import load_experiment

FASTEST = """
    --bf16 --transformer-impl transformer_engine --attention-backend fused --cross-entropy-loss-fusion
    --cross-entropy-fusion-impl te --use-distributed-optimizer --manual-gc --no-check-for-nan-in-loss-and-grad
    --rerun-mode disabled --no-one-logger
"""
FASTEST_EXPERTS = """
    --moe-grouped-gemm --moe-permute-fusion --moe-router-fusion --moe-token-dispatcher-type alltoall
"""
RECIPES = {
    "bf16": "",
    "fp8-delayed": "--fp8-format hybrid --fp8-recipe delayed --fp8-param-gather",
    "fp8-current": "--fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather",
}


def flags(experiment):
    model, train = experiment.model, experiment.train
    if set(model.mixers) != {"attention"}:
        sys.exit(
            f"This peer builds only layers of full attention, and the model has {sorted(set(model.mixers))}."
        )
    words = f"""
        --num-layers {model.num_layers} --hidden-size {model.hidden_size} --kv-channels {model.head_dim}
        --num-attention-heads {model.num_heads} --group-query-attention --num-query-groups {model.num_kv_heads}
        --ffn-hidden-size {model.ffn_hidden_size} --swiglu --normalization RMSNorm --disable-bias-linear
        --position-embedding-type rope --max-position-embeddings {model.max_positions}
        --vocab-size {model.vocab_size} --tokenizer-type NullTokenizer --hidden-dropout 0 --attention-dropout 0
        --seq-length {experiment.data.seq_length} --micro-batch-size {train.micro_batch_size}
        --global-batch-size {train.global_batch_size} --train-iters {train.steps} --lr {experiment.optimizer.lr}
        --dataloader-type external --eval-iters 0 --eval-interval {2 * train.steps} --log-interval {train.steps}
        {"--qk-layernorm" * model.qk_norm} {"--untie-embeddings-and-output-weights" * (not model.tie_embeddings)}
    """
    if moe := model.moe:
        words += f"""
            --num-experts {moe.experts} --moe-router-topk {moe.top_k} --moe-ffn-hidden-size {moe.ffn_hidden_size}
            --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff {moe.balance_loss} {FASTEST_EXPERTS}
        """
    return (words + FASTEST).split()


def stand_in_for_apex():
    """Megatron accumulates the output layer's gradient through Apex, whose function is this one cuBLAS call."""

    def wgrad_gemm_accum_fp32(x, dy, main_grad):
        torch.addmm(main_grad, dy.flatten(0, -2).T, x.flatten(0, -2), out_dtype=torch.float32, out=main_grad)

    name = "fused_weight_gradient_mlp_cuda"
    if find_spec(name) is None:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].wgrad_gemm_accum_fp32 = wgrad_gemm_accum_fp32


def random_rows(experiment):
    size = (experiment.train.micro_batch_size, experiment.data.seq_length + 1)
    while True:
        yield torch.randint(experiment.model.vocab_size, size, device="cuda")


def forward_step(batches, model):
    def summed(losses):
        total, count = losses.float().sum(), losses.new_full((), losses.numel(), dtype=torch.int32)
        return total, count, {"lm loss": torch.stack([total.detach(), count])}

    rows = next(batches)
    return model(rows[:, :-1].contiguous(), None, None, labels=rows[:, 1:].contiguous()), summed


def configure(words):
    from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
    from megatron.training.arguments import parse_and_validate_args
    from megatron.training.global_vars import set_run_config
    from megatron.training.vocab_utils import calculate_padded_vocab_size

    sys.argv[1:] = words
    args = parse_and_validate_args()
    args.padded_vocab_size = calculate_padded_vocab_size(
        args.vocab_size, args.make_vocab_size_divisible_by, 1
    )
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    config.model.transformer.fused_single_qkv_rope = True  # which has no flag
    set_run_config(config)
    return config


def main(recipe, file, *words):
    overrides = list(takewhile(lambda word: not word.startswith("--"), words))
    experiment, steps, ends = load_experiment(file, overrides), [], [time.perf_counter()]
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", **loopback}
    # On Hopper the default is one cuBLAS call for each expert.
    os.environ.setdefault("NVTE_USE_CUTLASS_GROUPED_GEMM", "1")
    stand_in_for_apex()

    import transformer_engine.pytorch  # noqa: F401 (Megatron would go on without it)
    from megatron.core.datasets import utils
    from megatron.core.enums import ModelType
    from megatron.core.rerun_state_machine import RerunDataIterator
    from megatron.training import pretrain
    from megatron.training.callbacks import CallbackManager

    def record(context):
        loss = context.loss_dict["lm loss"].item()
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
        peak = torch.cuda.max_memory_allocated()
        steps.append({"seconds": ends[-1] - ends[-2], "loss": loss, "peak_memory": peak})

    config = configure([*flags(experiment), *RECIPES[recipe].split(), *words[len(overrides) :]])
    utils.compile_helpers = lambda: None  # the wheel holds the library, and no Makefile
    callbacks, batches = CallbackManager(), RerunDataIterator(random_rows(experiment))
    callbacks.register("on_train_step_end", record)
    with tempfile.TemporaryDirectory() as scratch:
        pretrain(
            *(config, None, ModelType.encoder_or_decoder, forward_step),
            store=torch.distributed.FileStore(f"{scratch}/store", 1),
            callbacks=callbacks,
            build_tokenizer=False,
            next_train_iterator=lambda *_: batches,
        )
        torch.distributed.destroy_process_group()
    print(json.dumps(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
