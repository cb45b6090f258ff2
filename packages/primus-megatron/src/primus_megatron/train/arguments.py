"""The plan's settings, through Megatron's own parser, converters and validation."""

import argparse
import math
import sys
import traceback
from functools import partial
from typing import Any, NoReturn

from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.config import PretrainConfigContainer
from megatron.training.vocab_utils import calculate_padded_vocab_size

from primus_core.backend import ConfigError
from primus_megatron.config.schema import OWN_KEYS


def configure(native: dict[str, Any]) -> PretrainConfigContainer:
    """Also sets Megatron's global arguments. Raises ConfigError for what Megatron refuses."""
    if native.get("attention_backend") == "local":
        native = native | {"spec": ["local"]}  # Megatron asks for this, and we bring our own spec
    expert_ranks = native["expert_model_parallel_size"]
    if native.get("use_torch_fsdp2"):
        # Megatron asks for these too. Our wrapper takes experts and a tied head, and `build_stage` does the tying.
        native = native | {"untie_embeddings_and_output_weights": True, "expert_model_parallel_size": 1}
    # The parser cannot be given an empty list, and must not see the keys that the backend carries out.
    parsed = {
        key: value
        for key, value in native.items()
        if value != [] and key not in (*OWN_KEYS, "async_save", "use_megatron_fsdp")
    }
    try:
        args = parse_and_validate_args(extra_args_provider=partial(_prepare, parsed))
        args.spec, args.recompute_modules = None, native.get("recompute_modules")
        args.expert_model_parallel_size = expert_ranks
        args.padded_vocab_size = calculate_padded_vocab_size(
            args.vocab_size, args.make_vocab_size_divisible_by, args.tensor_model_parallel_size
        )
        # Megatron wants heads for each tensor rank even with no attention. Checkpoints record the real number.
        heads = args.num_attention_heads
        args.num_attention_heads = math.lcm(heads, args.tensor_model_parallel_size)
        config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
        # A key for each layer, so that one tensor can be read or filled without the others.
        config.model.transformer.hetereogenous_dist_checkpoint = True
        config.validate()
        config.finalize()
        args.num_attention_heads = config.model.transformer.num_attention_heads = heads
    except (AssertionError, ValueError, RuntimeError, ImportError) as error:
        raise ConfigError(f"Megatron refused these settings: {str(error) or _failed_check(error)}") from error
    return config


def command_line(parser: argparse.ArgumentParser, native: dict[str, Any]) -> list[str]:
    actions: dict[str, list[argparse.Action]] = {}
    for action in parser._actions:
        actions.setdefault(action.dest, []).append(action)
    return [word for key, value in native.items() for word in _words(actions[key], value)]


def _words(actions: list[argparse.Action], value: Any) -> list[str]:
    first = actions[0]
    flag = first.option_strings[0]
    if isinstance(first, argparse.BooleanOptionalAction):
        return [flag if value else "--no-" + flag[2:]]
    if first.nargs == 0:
        flags = [action.option_strings[0] for action in actions if action.const == value]
        if not flags and bool(first.default) != value:
            raise ValueError(f"its parser has no way to set {first.dest} to {value}")
        return flags[:1]
    if first.nargs is not None:
        return [flag, *map(str, value if isinstance(value, list) else [value])]
    return [f"{flag}={'[' + ','.join(map(str, value)) + ']' if isinstance(value, list) else value}"]


def _prepare(native: dict[str, Any], parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Megatron calls this between building its parser and running it on `sys.argv`."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sys.argv = ["megatron", *command_line(parser, native)]
    parser.error = refuse  # type: ignore[method-assign]
    return parser


def _failed_check(error: Exception) -> str:
    """Many of Megatron's assertions have no message, and then their text is the best one."""

    return traceback.extract_tb(error.__traceback__)[-1].line or type(error).__name__
