"""The `launch` section of an experiment."""

from typing import Literal

from primus_core.config.section import Section, Size


class Launch(Section):
    """Where the ranks run."""

    processes: Size | None = None
    """Ranks on each node. Default: the GPUs found, else the fewest that the layout needs."""
    nodes: Size = 1
    """Number of machines."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """`auto` takes GPUs when there are any."""
