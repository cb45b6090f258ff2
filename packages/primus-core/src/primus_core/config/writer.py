"""An experiment as it is shown and stored: resolved, loadable, and with secrets masked."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from primus_core.config.experiment import Experiment
from primus_core.config.variables import escape

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASS(WORD|WD)?|(API)?KEY|CREDENTIALS?|AUTH)(_|$)", re.I)
_SECRET_VALUE = re.compile(r"://[^/\s]*@|\bhf_\w{30,}")


def is_secret(name: str, value: object) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(str(value)))


def mask(env: Mapping[str, str]) -> dict[str, str]:
    """A secret becomes a reference to itself, so that a stored file reads it from the environment."""
    return {name: f"${{{name}}}" if is_secret(name, value) else value for name, value in env.items()}


def masked(experiment: Experiment) -> dict[str, Any]:
    return experiment.to_dict() | {"env": mask(experiment.env)}


def to_yaml(experiment: Experiment) -> str:
    values = _escaped(experiment.to_dict())
    values["env"] = mask(values["env"])
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return escape(value) if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)
