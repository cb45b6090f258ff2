"""An entry of `phases`."""

from typing import Any, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from primus_core.settings.dotted import flatten, nest
from primus_core.settings.section import Section, Size, TokenCount

_STARTS = ("after_tokens", "after_steps")
_MAY_CHANGE = (
    "data.",
    "train.",
    "parallel.",
    "model.rope_theta",
    "model.rope_scaling",
    "model.max_positions",
)
# What makes the run one run, and what a checkpoint cannot be loaded without.
_FIXED = {
    "data": "tokenizer chat_template template_options held_out eval_files mock cache download_cache download_cache_gib",
    "train": "task steps epochs tokens skip_data seed kernels vision_tower",
    "parallel": "shard",
}


class Phase(Section):
    after_tokens: TokenCount | None = None
    after_steps: Size | None = None
    data: dict[str, Any] = Field(default_factory=dict)
    train: dict[str, Any] = Field(default_factory=dict)
    parallel: dict[str, Any] = Field(default_factory=dict)
    model: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = flatten(values)
        for key in (key for key in given if key not in _STARTS):
            section, name, *_ = *key.split("."), ""
            if not key.startswith(_MAY_CHANGE):
                raise ValueError(
                    f"a phase cannot set {key}. It has after_tokens or after_steps, and keys under data, train "
                    "and parallel, or model.rope_theta, model.rope_scaling and model.max_positions"
                )
            if name in _FIXED.get(section, "").split():
                raise ValueError(f"{section}.{name} holds for the whole run. Set it outside phases")
        return nest(given)

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if (self.after_tokens is None) == (self.after_steps is None):
            raise ValueError(
                "give after_tokens or after_steps. The keys outside phases are the first phase's"
            )
        return self

    @model_serializer(mode="wrap")
    def _without_unset(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in handler(self).items() if value}

    @property
    def settings(self) -> dict[str, Any]:
        """By dotted key."""
        return flatten(self.model_dump(exclude=set(_STARTS)))

    def has_begun(self, steps: int, tokens: int) -> bool:
        return steps >= self.after_steps if self.after_steps else tokens >= (self.after_tokens or 0)
