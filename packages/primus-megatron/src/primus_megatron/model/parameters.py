"""Parameters of the modules that Megatron does not supply, marked the way its machinery expects."""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from torch.distributed import ProcessGroup


def parameter(config: TransformerConfig, *shape: int, **marks: Any) -> torch.nn.Parameter:
    """Whole on every tensor-parallel rank, unless `marks` say otherwise. `build_stage` gives it its value."""
    device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
    made = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
    # Each rank sees only its part of the sequence, so Megatron must sum the gradient over them.
    vars(made).update({"sequence_parallel": config.sequence_parallel, "needs_value": True} | marks)
    return made


def column(
    config: TransformerConfig, group: ProcessGroup, inputs: int, outputs: int, *, bias: bool = False
) -> Any:
    """Each rank makes its share of the outputs."""
    return ColumnParallelLinear(
        inputs, outputs, config=config, init_method=config.init_method, bias=bias, tp_group=group
    )


def row(config: TransformerConfig, group: ProcessGroup, inputs: int, outputs: int) -> Any:
    """Each rank takes its share of the inputs."""
    return RowParallelLinear(
        *(inputs, outputs),
        config=config,
        init_method=config.output_layer_init_method,
        bias=False,
        input_is_parallel=True,
        skip_bias_add=True,
        tp_group=group,
    )
