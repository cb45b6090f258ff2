"""A frozen vision tower, whose outputs take the place of the image tokens' embeddings."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from primus_kernels.layers.frozen_weights import as_tensor
from primus_kernels.layers.host import Host
from primus_kernels.layers.micro_batch import MicroBatch


class VisionTower:
    """Outside the engine: it has no gradient, and no place in a checkpoint. It is loaded at the first image."""

    def __init__(self, host: Host, layers: Collection[int]) -> None:
        """`layers` are the numbers of those in this pipeline stage."""
        self._host, self._layers = host, layers
        self._module: Any = None

    @torch.no_grad()
    def __call__(self, batch: MicroBatch) -> Callable[[Tensor], Tensor]:
        """Sets `batch.deepstack`, and returns what to apply to the embedded tokens."""
        images = batch.images
        if images is None or min(self._layers, default=0) > images.deepstack_layers:
            return lambda embedded: embedded
        # Each rank encodes only the images of which it has tokens.
        owner, token = (batch.in_stream(each) for each in (images.of_token, images.token))
        own = np.unique(owner[owner >= 0])
        if not own.size:
            return lambda embedded: embedded
        values, grids = zip(*(images.patches(int(each)) for each in own), strict=True)
        pixels = torch.cat([batch.on_device(each) for each in values]).to(self._host.dtype)
        output = self._loaded()(pixels, grid_thw=batch.on_device(np.concatenate(grids)), return_dict=True)
        sizes = np.array(images.sizes)[own]
        starts = (sizes.cumsum() - sizes)[np.searchsorted(own, owner)]
        rows, seen = batch.on_device(starts + token), batch.on_device(owner >= 0)[..., None]
        if images.deepstack_layers:
            following = enumerate(output.deepstack_features, 1)
            batch.deepstack |= {n: each[rows] * seen for n, each in following if n in self._layers}
        features = output.pooler_output
        return lambda embedded: torch.where(seen, features[rows].to(embedded.dtype), embedded)

    def _loaded(self) -> Any:
        if self._module is None:
            assert self._host.vision
            (build, read), device = self._host.vision(), self._host.device
            # Its random initial values must not move the generator that dropout draws from.
            with torch.random.fork_rng([] if device.type == "cpu" else [device]), device:
                module = build(self._host.dtype)
            for name, tensor in module.state_dict().items():
                tensor.copy_(as_tensor(read(name)).view(tensor.shape))
            self._module = module.eval().requires_grad_(False)
        return self._module
