"""Building one pipeline stage of the model."""

from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.training import get_args
from torch import Tensor

from primus_core.training import Run, rotary_frequencies
from primus_megatron.model.fp8 import use_fp8
from primus_megatron.model.layer import RMSNorm
from primus_megatron.model.lora import Adapters
from primus_megatron.model.samples import offsets_of
from primus_megatron.model.spec import stock_spec, tuned_spec
from primus_megatron.model.weights import fill, load_weights


class _PositionsGPT(GPTModel):
    """Hands the layers the tokens' positions, in the place of a table of rotary angles."""

    def _preprocess(self, input_ids: Tensor, position_ids: Tensor, **inputs: Any) -> tuple[Any, ...]:
        if not self.pre_process and offsets_of(inputs["packed_seq_params"]) is not None:
            arrived = self.decoder.input_tensor
            self.decoder.input_tensor = arrived.view(-1, 1, arrived.size(-1))
        embedded, _, *rest = super()._preprocess(input_ids, position_ids, **inputs)
        return embedded, position_ids, *rest


class _AdaptedGPT(_PositionsGPT):
    """A frozen stage, whose checkpoints hold only its adapters."""

    adapters: Adapters

    def shared_embedding_or_output_weight(self) -> Any:
        """Megatron sums this tensor's gradient over the first and the last stage."""
        tied = self.adapters.tied_rows if hasattr(self, "adapters") else None
        return super().shared_embedding_or_output_weight() if tied is None else tied

    def _preprocess(self, input_ids: Tensor, position_ids: Tensor, **inputs: Any) -> tuple[Any, ...]:
        embedded, *rest = super()._preprocess(input_ids, position_ids, **inputs)
        if embedded is not None and torch.is_grad_enabled() and not embedded.requires_grad:
            # Megatron's recomputation goes back only through inputs that need a gradient.
            embedded = embedded.detach().requires_grad_()
        return embedded, *rest

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.adapters.sharded()

    def load_state_dict(self, state_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> None:
        self.adapters.load(state_dict)


def build_stage(
    run: Run, fused_loss: bool, *, pre_process: bool, post_process: bool, config: TransformerConfig, pg_collection: Any,
    vp_stage: int | None = None,
) -> GPTModel:  # fmt: skip
    """Megatron's model provider."""
    model, args = run.experiment.model, get_args()
    tuned = run.experiment.train.kernels != "stock"
    spec = stock_spec(config)
    if tuned:
        place = config, vp_stage, pg_collection.pp.rank()
        first = get_transformer_layer_offset(*place)
        layers = range(first, first + get_num_layers_to_build(*place))
        spec = TransformerBlockSubmodules([tuned_spec(run, config, layer) for layer in layers], RMSNorm)
    stage = (_AdaptedGPT if run.experiment.lora else _PositionsGPT if tuned else GPTModel)(
        config=config,
        transformer_layer_spec=spec,
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        logit_dtype=args.logit_dtype,
        share_embeddings_and_output_weights=model.tie_embeddings,
        position_embedding_type="none" if tuned else "rope",
        pg_collection=pg_collection,
        vp_stage=vp_stage,
    )
    # An attribute and not a buffer, which would be cast to bf16 with the weights.
    frequencies = torch.from_numpy(rotary_frequencies(model)).to(torch.cuda.current_device())
    if tuned:
        for layer in stage.decoder.layers:
            layer.self_attention.frequencies = frequencies
            # Megatron tells only such a layer's block where the samples lie.
            layer.is_moe_layer = run.experiment.train.task == "sft" and model.has_experts(
                layer.layer_number - 1
            )
            # A router balances over the prompts too, and tensor ranks each hold a part of the row.
            layer.feeds_loss = (
                fused_loss
                and post_process
                and layer.layer_number == model.num_layers
                and not layer.is_moe_layer
                and pg_collection.tp.size() == 1
            )
            layer.leaves_sum = (
                config.recompute_granularity != "full" and layer is not stage.decoder.layers[-1]
            )
    else:
        stage.rotary_pos_emb.inv_freq = frequencies
    if tuned and run.plan.precision == "fp8":
        use_fp8(run, stage.decoder)
    if fused_loss and pre_process:
        # The flag makes a tied embedding build a dense gradient, to join one that the fused loss never makes.
        vars(stage.embedding.word_embeddings.weight).pop("zero_out_wgrad", None)
    weights = run.first_weights()
    if weights and run.experiment.parallel.shard == "weights":
        # Left for `ShardedStage`, so that the whole model is never written to memory.
        stage.fill_shards = partial(fill, model=model, weights=weights)
    elif weights:
        load_weights(stage, model, weights)
    elif not run.plan.resume:
        load_weights(stage, model, run.portable_weights(), only_unset=True)
    if run.experiment.lora:
        stage.adapters = Adapters(stage, run)
    return stage
