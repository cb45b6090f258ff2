"""The adapters of a Megatron job: `lora.*`, or Megatron-Bridge's `peft`."""

from primus_core.config.experiment import Experiment
from primus_core.loading.amd.module import AmdModule
from primus_core.model.description import Model
from primus_core.model.lora import targets_in

_TARGETS = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
}
_LATENT = (
    "linear_q_proj",
    "linear_q_down_proj",
    "linear_q_up_proj",
    "linear_kv_down_proj",
    "linear_kv_up_proj",
)


def asked(amd: AmdModule) -> str | None:
    """The key that turns LoRA on."""
    if str(amd.raw("peft")).lower() == "lora":
        return "peft"
    return "lora.enabled" if amd.on("lora.enabled") else None


def judge(amd: AmdModule, draft: Experiment) -> None:
    key = asked(amd)
    amd.require("peft", "lora none", "expected lora or none")
    if not key:
        amd.agree("lora.enabled")
        amd.idle("lora.* peft.* peft_*", "LoRA is off")
        return
    amd.set(key, {"lora.dropout": 0} if _spelled(amd, "dropout") not in amd.given else {})
    for theirs, ours in (("dim", "rank"), ("alpha", "alpha"), ("dropout", "dropout")):
        amd.copy(_spelled(amd, theirs), f"lora.{ours}")
    targets, position, first, second = (
        _spelled(amd, name)
        for name in ("target_modules", "dropout_position", "lora_A_init_method", "lora_B_init_method")
    )
    if amd.raw(targets):
        _targets(amd, targets, draft.model)
    elif key == "peft":
        how = "without peft.target_modules the adapters go on Primus's default lora.targets, and not on the recipe's"
        amd.differs(key, amd.values_of(key), how)
    if amd.read(_spelled(amd, "dropout"), "float"):
        amd.require(position, "pre", "dropout is applied to an adapter's input. Use pre")
    amd.require(second, "zero", "an adapter's second matrix starts at zero")
    if amd.raw(first) == "xavier":
        amd.differs(first, {}, "an adapter's first matrix is drawn as PEFT draws it (kaiming)")
    amd.require(first, "kaiming", "expected xavier or kaiming")
    amd.agree(f"lora.enabled {position} {targets}")


def _spelled(amd: AmdModule, name: str) -> str:
    """The spelling of a setting that counts: the command line's, or else Megatron-Bridge's."""
    given = [key for key in (f"peft.{name}", f"peft_{name}", f"lora.{name}") if key in amd.given]
    chosen, *others = sorted(given, key=amd.typed, reverse=True) or [f"lora.{name}"]
    amd.judge(" ".join(others), "translated", f"{chosen} takes its place")
    return chosen


def _targets(amd: AmdModule, key: str, model: Model) -> None:
    """As in Megatron, a name selects the layers of that name which the model has, its experts' included."""
    modules = amd.words(key)
    if unknown := [name for name in modules if name not in (*_TARGETS, *_LATENT)]:
        amd.refuse(key, f"expected some of {', '.join((*_TARGETS, *_LATENT))}; got {unknown[0]!r}")
        return
    feed_forward = {"linear_fc1", "linear_fc2"} & set(modules)
    if model.moe and len(feed_forward) == 1:
        amd.refuse(key, "experts take adapters on both of linear_fc1 and linear_fc2, or on neither")
        return
    latent = model.latent_attention is not None
    chosen = [
        each for name in modules if not (latent and name == "linear_qkv") for each in _TARGETS.get(name, ())
    ]
    chosen += ["experts"] if feed_forward else []
    how = "projections that Megatron fuses each get an adapter of their own"
    if latent and set(modules) & set(_LATENT):
        chosen, how = [*chosen, "attention"], f"{how}, and so do all of MLA's"
    if present := [each for each in chosen if each in targets_in(model)]:
        amd.differs(key, {"lora.targets": present}, how)
    else:
        amd.refuse(key, "this model has none of these layers")
