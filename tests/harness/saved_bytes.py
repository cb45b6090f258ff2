"""A warm Megatron whose ranks stop after one forward pass, and write down what they hold."""

import json
import os
from pathlib import Path

from harness import warm


def _measuring(forward):
    import torch

    from primus_core.errors import PrimusError

    def step(self, batches, model):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks

        def recording(pack, unpack):
            def record(tensor):
                if isinstance(kept := pack(tensor), torch.Tensor):
                    saved.append(kept)
                return kept

            return hooks(record, unpack)

        # Only the innermost hooks run, so a layer's own must record too.
        torch.autograd.graph.saved_tensors_hooks = recording
        with recording(lambda x: x, lambda x: x):
            forward(self, batches, model)
        weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
        # Read only now, because selective recompute empties storages that were saved earlier.
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}
        found = {
            "activations": sum(size for address, size in storages.items() if address not in weights),
            "weights": sum(each.nbytes for each in model.parameters()),
            "gradients": sum(each.main_grad.nbytes for each in model.parameters() if each.requires_grad),
        }
        if torch.distributed.get_rank() == 0:
            Path(os.environ["MEASURED"]).write_text(json.dumps(found))
        torch.distributed.barrier()
        raise PrimusError("measured")

    return step


if __name__ == "__main__":
    from primus_megatron.train.step import ForwardStep

    ForwardStep.__call__ = _measuring(ForwardStep.__call__)
    warm.serve("megatron")
