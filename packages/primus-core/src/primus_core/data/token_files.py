"""How a plan names tokenized data. Quick to import."""

from dataclasses import dataclass

from primus_core.data.remote import RemoteFile
from primus_core.errors import ConfigError
from primus_core.files import shown


@dataclass(frozen=True)
class Header:
    """What a `.idx` file says of its pair."""

    dtype: str
    tokens: int
    sequences: int
    documents: int


@dataclass(frozen=True)
class Shard:
    """A `.bin`/`.idx` pair in Megatron's format, at a path or a URL."""

    prefix: str
    header: Header | None = None
    """Where the launcher has read it, so that each rank need not open every shard."""
    remote: tuple[RemoteFile, RemoteFile] | None = None
    """With the header, the `.bin` and the `.idx` at a URL."""


@dataclass(frozen=True)
class Tokens:
    """One source's tokens."""

    prefix: str
    """Names them. Without `shards`, it is their one pair of files."""
    weight: float | None = None
    content: str | None = None
    """What its position is recorded under."""
    shards: tuple[Shard, ...] = ()
    """End to end."""
    eval_set: str | None = None
    """The one of `eval.sets` that they belong to."""

    @property
    def all_shards(self) -> tuple[Shard, ...]:
        return self.shards or (Shard(self.prefix),)


def missing_half(path: str) -> ConfigError:
    return ConfigError(f"{shown(path)} is missing: token files come as a .bin and .idx pair")
