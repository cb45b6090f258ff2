"""Telling tokens and passwords from other values, so that none is shown or stored."""

import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASS(WORD|WD)?|(API)?KEY|CREDENTIALS?|AUTH)(_|$)", re.I)
_SECRET_VALUE = re.compile(r"://[^/\s]*@|\bhf_\w{30,}")


def is_secret(name: str, value: object) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(str(value)))


def mask(env: Mapping[str, str]) -> dict[str, str]:
    """A secret becomes a reference to itself, so that a stored file reads it from the environment."""
    return {name: f"${{{name}}}" if is_secret(name, value) else value for name, value in env.items()}
