"""What a cache entry records beside its tokens: the fate of the records, and the size of each file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from primus_core.files import write_whole

_PARTS = (".bin", ".idx", ".mask", ".pos", ".per_token", ".per_sample")


@dataclass
class Counts:
    """Of records. Those that are kept whole, truncated and dropped add up to all."""

    kept: int = 0
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    """By reason."""
    remarks: dict[str, int] = field(default_factory=dict)
    """Of records that were kept."""
    first: dict[str, str] = field(default_factory=dict)
    """The place of the first record that was `truncated`, and of the first with each reason or remark."""
    metadata: list[str] = field(default_factory=list)
    """The fields that were not read."""
    special_tokens: int = 0
    """Spelled out inside documents."""

    def drop(self, reason: str, place: str) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + 1
        self.first.setdefault(reason, place)

    def remark(self, remark: str, place: str) -> None:
        self.remarks[remark] = self.remarks.get(remark, 0) + 1
        self.first.setdefault(remark, place)

    def total(self) -> int:
        return self.kept + self.truncated + sum(self.dropped.values())

    def losses(self) -> list[str]:
        """A phrase for each way in which records were cut, left out or remarkable."""
        found = [(self.truncated, "truncated to data.seq_length", "truncated")] * bool(self.truncated)
        found += [(count, f"dropped: {reason}", reason) for reason, count in self.dropped.items()]
        found += [(count, remark, remark) for remark, count in self.remarks.items()]
        special = f"{self.special_tokens:,} special tokens inside documents, which stay tokens"
        phrases = [f"{count:,} {phrase} (first: {self.first[key]})" for count, phrase, key in found]
        return phrases + [special] * bool(self.special_tokens)


def read_counts(prefix: str) -> Counts:
    stored = json.loads(Path(prefix + ".json").read_text())
    return Counts(**{name: value for name, value in stored.items() if name != "sizes"})


def finish(prefix: str, counts: Counts) -> None:
    write_whole(Path(prefix + ".json"), json.dumps(asdict(counts) | {"sizes": _sizes(prefix)}))


def is_complete(prefix: str) -> bool:
    """Whether the entry was finished, and none of its files has since been deleted or cut short."""
    try:
        return bool(json.loads(Path(prefix + ".json").read_text()).get("sizes") == _sizes(prefix))
    except (FileNotFoundError, ValueError):
        return False


def _sizes(prefix: str) -> dict[str, int]:
    return {part: path.stat().st_size for part in _PARTS if (path := Path(prefix + part)).exists()}
