"""A preset that stands beside `model.from` must describe those weights."""

from primus_core.config.assemble import assemble
from primus_core.config.experiment import Experiment
from primus_core.config.keys import flatten
from primus_core.config.layers import override_layers

_NOT_THE_NETWORK = ("preset", "from", "init", "init_std", "max_positions")
_TUNING = ("moe.balance_loss", "moe.bias_update_rate")


def check_preset_fits_weights(experiment: Experiment) -> None:
    """A wrong rotary base would load with no error, and train from nonsense. What the user set is obeyed."""
    model = experiment.model
    if not (model.preset and model.from_):
        return
    preset, published = (
        flatten(assemble([], override_layers([f"model.{key}={name}"]), experiment.backend).to_dict()["model"])
        for key, name in (("preset", model.preset), ("from", model.from_))
    )
    used = flatten(experiment.to_dict()["model"])
    for key in preset | published:
        own = not (experiment.origin(f"model.{key}") or "preset ").startswith("preset ")
        if (
            key not in (*_NOT_THE_NETWORK, *_TUNING)
            and not own
            and used.get(key) == preset.get(key) != published.get(key)
        ):
            raise experiment.error(
                f"its config.json gives model.{key} the value {published.get(key)}, and the preset "
                f"{model.preset} has {preset.get(key)}. Set model.preset to null to take its shape.",
                "model.from",
            )
