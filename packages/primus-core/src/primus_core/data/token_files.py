"""How a plan names tokenized data. Quick to import."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tokens:
    """Tokenized files in Megatron's format."""

    prefix: str
    weight: float | None = None
    content: str | None = None
    """What its position is recorded under."""
