"""The model families of other packages, and of an experiment's `plugins`."""

from functools import cache
from importlib import metadata

from primus_core.model.family import Family


@cache
def added_families() -> dict[str, Family]:
    """By `model_type`. One takes the place of a family of ours with that type."""
    classes = [point.load() for point in metadata.entry_points(group="primus.families")]
    return {each.model_type: each() for each in classes}
