"""Experiment files of AMD's Primus, read as one more front end to the same Experiment."""

from primus_core.settings.setting import Layer

RUN_FOLDER = ("workspace", "work_group", "user_name", "exp_name")


def is_amd_file(layers: list[Layer]) -> bool:
    return any(key.partition(".")[0] in ("modules", *RUN_FOLDER) for layer in layers for key in layer)
