"""What a backend needs inside a worker. What it needs for planning is in `primus_core.backend`."""

from primus_core.checkpoint.checksums import checksums
from primus_core.data.batch import Batch
from primus_core.model.rotary import rotary_frequencies
from primus_core.model.specs import layer_specs
from primus_core.model.tensors import tensor_shapes
from primus_core.model.weights import Weights
from primus_core.projection.program import Action, pipeline_program
from primus_core.projection.schedules import PipelineSchedule
from primus_core.worker.layer_statistics import model_parts
from primus_core.worker.layers import layer_settings, teacher_settings
from primus_core.worker.run import Run

__all__ = [
    "Action",
    "Batch",
    "PipelineSchedule",
    "Run",
    "Weights",
    "checksums",
    "layer_settings",
    "layer_specs",
    "model_parts",
    "pipeline_program",
    "rotary_frequencies",
    "teacher_settings",
    "tensor_shapes",
]
