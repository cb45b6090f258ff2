"""Starting JAX on this host's devices, and joining the other hosts."""

import os
import signal

import jax
from jax.experimental import multihost_utils

from primus_core.backend import ConfigError
from primus_core.training import Run


def start_jax(run: Run) -> None:
    plan, hosts = run.plan, int(os.environ["WORLD_SIZE"])
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    # Also for the matmuls that MaxText gives no precision of their own.
    jax.config.update("jax_default_matmul_precision", plan.native["matmul_precision"])
    if plan.machine.device == "gpu":
        used = ",".join(map(str, range(plan.layout.world_size // hosts)))
        jax.config.update("jax_cuda_visible_devices", used)
        jax.config.update("jax_rocm_visible_devices", used)
    if hosts > 1:
        host = os.environ["MASTER_ADDR"]
        address = f"{f'[{host}]' if ':' in host else host}:{os.environ['MASTER_PORT']}"
        local = host in ("localhost", "::1") or host.startswith("127.")
        jax.distributed.initialize(
            address,
            num_processes=hosts,
            process_id=run.rank,
            coordinator_bind_address=address if local else None,
            cluster_detection_method="deactivate",  # it would ask cloud metadata servers
            initialization_timeout=plan.native["jax_distributed_initialization_timeout"],
            shutdown_timeout_seconds=run.experiment.launch.engine_timeout,
        )
    try:
        found = jax.device_count()
    except RuntimeError as error:
        raise ConfigError(
            f"JAX {jax.__version__} cannot use the {plan.machine.name}. For NVIDIA, add `--extra cuda` to "
            f"`uv run`, or run `pip install 'jax[cuda13]=={jax.__version__}'`. For AMD, install JAX's ROCm plugin. "
            f"Or set launch.device to cpu. JAX says: {error}"
        ) from error
    if found != plan.layout.world_size:
        raise ConfigError(f"this run needs {plan.layout.world_size} device(s), and JAX has {found}")


def on_any_host(value: bool) -> bool:
    return value if jax.process_count() == 1 else bool(multihost_utils.process_allgather(value).any())


class StopRequest:
    """SIGTERM on any host, seen by all of them at the same step."""

    def __init__(self) -> None:
        self._signalled = False
        if jax.process_count() == 1:  # among several hosts, JAX's own service has the signal
            signal.signal(signal.SIGTERM, self._note)

    def reached(self, step: int) -> bool:
        """Call once for every step."""
        return self._signalled or bool(multihost_utils.reached_preemption_sync_point(step))

    def _note(self, *_: object) -> None:
        self._signalled = True
