"""Real NCCL ranks on the GPUs that there are, forked as in `warm.py`.

NCCL refuses two ranks on one GPU only if it takes them for one host. So when the GPUs run out, the next ranks get
another host id and talk to the earlier ones over loopback sockets. That proves results and streams, and no speed.
"""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest

from harness import warm
from primus_core.cluster import machine
from primus_core.launch import local, worker


@pytest.fixture(scope="session")
def gpu_engine():
    with ExitStack() as started:

        @cache
        def engine(backend):
            made = warm.WarmEngine(backend, __name__, TRITON_INTERPRET="0")
            started.callback(made.close)
            return made

        yield engine


@pytest.fixture
def nccl(train, gpu_engine, monkeypatch):
    """As `train`, on a GPU for each rank. The settings must give `launch.processes`."""
    if not (found := machine.visible_gpus()):
        pytest.skip("needs a GPU")
    monkeypatch.setattr(machine, "visible_gpus", lambda: replace(found, gpus=64))
    monkeypatch.setattr(
        local, "start_workers", lambda plan, *rest: gpu_engine(plan.backend).start_workers(plan, *rest)
    )
    return lambda settings, **options: train(f"launch.device=gpu {settings}", **options)


def _serve(backend):
    import torch

    # A process that has started CUDA cannot fork, and the engines would start it as they are imported.
    hidden = ExitStack()
    hidden.enter_context(mock.patch("torch._C._cuda_getDeviceCount", return_value=0))
    hidden.enter_context(mock.patch("torch._C._cuda_init", side_effect=RuntimeError("not in the parent")))
    sys.modules.update(dict.fromkeys(("fla", "transformer_engine", "apex")))
    main = worker.main

    def on_its_gpu(*args):
        hidden.close()
        host, gpu = divmod(int(os.environ["RANK"]), torch.cuda.device_count())
        os.environ.update(LOCAL_RANK=str(gpu), NCCL_HOSTID=f"host{host}", NCCL_IB_DISABLE="1")
        if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
            os.environ.update(
                TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", TORCH_SYMM_MEM_DISABLE_MULTICAST="1"
            )
        return main(*args)

    worker.main = on_its_gpu
    warm.serve(backend)


if __name__ == "__main__":
    _serve(sys.argv[1])
