"""What became of each key of a file in another tool's format."""

from dataclasses import dataclass
from typing import Literal

from primus_core.errors import ConfigError
from primus_core.settings.setting import Setting

type Status = Literal["applied", "translated", "no effect", "refused"]


@dataclass(frozen=True)
class Verdict:
    setting: Setting
    status: Status
    why: str = ""
    sets: tuple[str, ...] = ()
    """The keys of the experiment that it gave a value."""


class Refused(ConfigError):
    """The file cannot run. `config explain` still shows the keys that were judged."""

    def __init__(self, message: str, verdicts: dict[str, Verdict]) -> None:
        super().__init__(message)
        self.verdicts = verdicts
