"""The z-losses, skipped spikes, undecayed embeddings and each layer's statistics, against transformers in fp64."""

import re
import statistics
from collections import Counter, defaultdict

import pytest
import torch
from harness.chats import write_chats
from harness.corpora import write_short_texts
from harness.families import plain
from harness.oracle import (
    cosine_rate,
    experiment_and_batches,
    first_model,
    mean_loss,
    samples_of,
    with_initial_adapter,
)
from harness.tiers import named, nightly
from torch.nn.functional import cross_entropy, linear

pytestmark = pytest.mark.e2e

MASKED = "data.document_masking=true"
STABLE = (
    "model.init=portable data.tokenizer=bytes "
    "data.files=[short.jsonl,spike.txt,spike.txt,spike.txt] data.held_out=0.1 "
    "train.steps=22 train.global_batch_size=4 eval.steps=0 optimizer.lr=1e-3 train.z_loss=0.01 "
    "optimizer.weight_decay=5 optimizer.decay_embeddings=false optimizer.skip_spikes=2 log.layers_every=3"
)


@pytest.fixture(autouse=True)
def _files(workdir):
    write_short_texts()
    (workdir / "spike.txt").write_text("~" * 60)  # its first rows come just after the sixteenth step


def routed(family):
    return f"{plain(family)} model.moe.z_loss=0.02"


def part_of(name):
    layer = re.search(r"layers\.\d+", name)
    return layer[0] if layer else "embedding" if "embed" in name else "head" if "lm_head" in name else "norm"


def norms_by_part(tensors):
    squares = Counter()
    for name, tensor in tensors:
        squares[part_of(name)] += tensor.square().sum().item()
    return {part: total**0.5 for part, total in squares.items()}


class Routers:
    """Records the logits and the choices of transformers' routers."""

    def __init__(self, model, top_k):
        self.squares, self.chosen = [], defaultdict(Counter)
        for name, module in model.named_modules():
            if name.endswith((".gate", ".router")):
                module.register_forward_hook(lambda *call, name=name: self._add(part_of(name), top_k, *call))

    def _add(self, layer, top_k, router, inputs, output):
        logits = linear(inputs[0].to(router.weight.dtype), router.weight, getattr(router, "bias", None))
        self.squares.append(logits.logsumexp(-1).square().sum())
        indices = [each for each in output if each.dtype == torch.int64] or [logits.topk(top_k).indices]
        self.chosen[layer].update(indices[0].flatten().tolist())


def documents(batch):
    if batch.segments is not None:
        return [(tokens, targets) for tokens, targets, *_ in samples_of(batch)]
    return zip(torch.from_numpy(batch.tokens), torch.from_numpy(batch.targets), strict=True)


def expected_events(result):
    """The fields of each step event and of each `layers` event."""
    experiment, batches = experiment_and_batches(result)
    train, settings, moe = experiment.train, experiment.optimizer, experiment.model.moe
    model = first_model(experiment, result.folder / "oracle")
    routers, weights = Routers(model, moe and moe.top_k), dict(model.named_parameters())
    exempt = {name for name, each in weights.items() if each.ndim < 2 or re.search("bias$|embed", name)}
    groups = [
        {"params": [weights[name] for name in names], "weight_decay": decay}
        for names, decay in ((weights.keys() - exempt, settings.weight_decay), (exempt, 0))
    ]
    optimizer, steps, layers = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=settings.eps), [], []
    for step in range(1, train.steps + 1):
        batch = batches.train(range((step - 1) * train.global_batch_size, step * train.global_batch_size))
        pairs = [
            (model(each[None], use_cache=False).logits[0], targets) for each, targets in documents(batch)
        ]
        logits, targets = map(torch.cat, zip(*pairs, strict=True))
        loss, z_loss = cross_entropy(logits, targets), logits.logsumexp(-1).square().mean()
        router_z = sum(routers.squares) / len(targets)
        (loss + train.z_loss * z_loss + (moe.z_loss * router_z if moe else 0)).backward()
        gradients = norms_by_part(
            (name, each.grad) for name, each in weights.items() if each.grad is not None
        )
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), settings.clip_grad).item()
        before = [each["grad_norm"] for each in steps]
        limit = (
            statistics.mean(before) + settings.skip_spikes * statistics.stdev(before) if step > 16 else norm
        )
        steps.append({"loss": loss.item(), "z_loss": z_loss.item(), "grad_norm": norm})
        steps[-1] |= {"router_z_loss": router_z.item() / len(routers.chosen)} if moe else {}
        steps[-1] |= {"skipped": 1} if norm > limit else {}
        for group in optimizer.param_groups:
            group["lr"] = cosine_rate(step, settings, train.steps)
        if norm <= limit:
            optimizer.step()
        optimizer.zero_grad()
        loads = {
            layer: [counts[expert] / counts.total() for expert in range(moe.experts)]
            for layer, counts in routers.chosen.items()
        }
        layers += [(step, norms_by_part(weights.items()), gradients, loads)] * (step % 3 == 0)
        routers.squares.clear()
        routers.chosen.clear()
    return steps, layers


def assert_follows(result, first=1):
    steps, layers = expected_events(result)
    assert {"skipped" in each for each in steps[16:]} == {True, False}
    for event, expected in zip(result.events("step"), steps[first - 1 :], strict=True):
        fields = {name: event[name] for name in ("skipped", *expected) if name in event}
        assert fields == pytest.approx(expected, rel=2e-5), event["step"]
    for event, (step, weights, gradients, loads) in zip(
        result.events("layers"), [each for each in layers if each[0] >= first], strict=True
    ):
        assert event["step"] == step
        assert event["weight_norm"] == pytest.approx(weights, rel=2e-5)
        assert event["grad_norm"] == pytest.approx(gradients, rel=1e-4)
        assert event["expert_load"] == loads
    assert "never_called" not in result.column("status", "patch")


CASES = {
    "megatron": f"backend=megatron {MASKED} {routed('qwen3_moe')}",
    "titan": nightly(f"backend=titan {MASKED} {routed('qwen3_moe')}"),
    "maxtext": nightly(f"backend=maxtext {MASKED} {routed('qwen3_moe')}"),
    "megatron-tied-pipeline": nightly(
        f"{MASKED} model.tie_embeddings=true parallel.pipeline=2 parallel.tensor=2"
    ),
    "megatron-experts": nightly(f"{MASKED} {routed('deepseek_v3')} parallel.expert=2 train.recompute=full"),
    "megatron-fsdp": nightly(f"{MASKED} parallel.shard=weights launch.processes=2"),
    "megatron-megatron-fsdp": nightly(
        f"{routed('mixtral')} parallel.shard=weights launch.processes=2 use_megatron_fsdp=true"
    ),
    "megatron-zbv": nightly(
        "model.num_layers=4 parallel.pipeline=2 parallel.virtual_stages=2 parallel.schedule=zbv "
        "train.micro_batch_size=1"
    ),
    "megatron-unsharded": nightly(f"{routed('gpt_oss')} parallel.shard=none launch.processes=2"),
    "megatron-recurrent": nightly(f"{MASKED} {routed('qwen3_5')}"),
    "megatron-chunks": nightly(f"{MASKED} {routed('llama4_scout')}"),
    "titan-tied-pipeline": nightly(
        f"backend=titan {MASKED} model.tie_embeddings=true parallel.pipeline=2 parallel.tensor=2"
    ),
    "titan-experts": nightly(f"backend=titan {MASKED} {routed('gpt_oss')} parallel.expert=2"),
    "titan-context": nightly(f"backend=titan {MASKED} {routed('mixtral')} parallel.context=2"),
    "titan-mamba": nightly(f"backend=titan {MASKED} {plain('mamba2')}"),
    "maxtext-tied-fsdp": nightly(f"backend=maxtext {MASKED} model.tie_embeddings=true launch.processes=2"),
    "maxtext-deepseek": nightly(
        f"backend=maxtext {MASKED} {routed('deepseek_v3')} maxtext.scan_layers=false"
    ),
    "maxtext-gpt-oss": nightly(f"backend=maxtext {MASKED} {routed('gpt_oss')} train.micro_batch_size=4"),
    "maxtext-llama4": nightly(f"backend=maxtext {routed('llama4_scout')} maxtext.num_vocab_tiling=2"),
}


@pytest.mark.parametrize("overrides", named(CASES))
def test_a_run_follows_transformers_on_the_documents_one_by_one(overrides, train):
    assert_follows(train(f"{STABLE} {overrides}"))


@pytest.mark.parametrize("backend", [nightly(name) for name in ("megatron", "titan", "maxtext")])
def test_a_resume_skips_the_same_steps(backend, train):
    settings = f"{STABLE} backend={backend} optimizer.decay_steps=22"
    skipped = [each["step"] for each in train(settings).events("step") if each.get("skipped")]
    # Just before a skipped step and just after, where Adam has counted fewer steps than the run.
    for last in (skipped[0] - 1, skipped[0]):
        train(f"{settings} train.steps={last}", output="resumed")
    assert_follows(train(f"{settings} launch.processes=2", output="resumed"), first=skipped[0] + 1)


@pytest.mark.parametrize(
    "overrides",
    [
        nightly("train.precision=bf16 optimizer.name=muon"),
        nightly("train.precision=bf16 train.kernels=stock launch.processes=2"),
        nightly("lora.rank=2 lora.tokens=[5] parallel.pipeline=2"),
        nightly("lora.rank=2 lora.tokens=[5] parallel.pipeline=2 backend=titan"),
    ],
)
def test_the_norms_are_those_of_what_trains(overrides, train):
    still = "model.init=portable train.steps=2 eval.steps=0 optimizer.lr=0 optimizer.min_lr=0"
    result = train(f"{still} log.layers_every=2 {overrides}")
    experiment, batches = experiment_and_batches(result)
    model = first_model(experiment, result.folder / "oracle")
    model = with_initial_adapter(model, experiment, result.folder / "adapter") if experiment.lora else model
    mean_loss(model, batches.train(range(8, 16))).backward()
    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    (event,) = result.events("layers")
    assert event["weight_norm"] == pytest.approx(norms_by_part(trained), rel=1e-3)
    assert event["grad_norm"] == pytest.approx(
        norms_by_part((name, each.grad) for name, each in trained), rel=2e-2
    )


@pytest.mark.parametrize("backend", [nightly("megatron"), nightly("titan")])
def test_in_fine_tuning_a_sample_weighs_in_the_routers_z_loss_as_in_the_loss(backend, train):
    settings = f"{routed('qwen3_moe')} {write_chats()} train.steps=1 eval.steps=0 model.moe.z_loss=0.5 train.z_loss=0.1"
    result = train(f"{settings} parallel.tensor=2", backend=backend)
    experiment, batches = experiment_and_batches(result)
    model, batch = first_model(experiment, result.folder / "oracle"), batches.train(range(4))
    routers, z_loss, router_z = Routers(model, 2), 0, 0
    for tokens, _, mask, _ in samples_of(batch):
        z_loss += (
            model(tokens[None], use_cache=False).logits[0, mask].logsumexp(-1).square().sum() / batch.count
        )
        router_z += sum(routers.squares) / len(tokens) * mask.sum() / batch.count
        routers.squares.clear()
    (mean_loss(model, batch) + 0.1 * z_loss + 0.5 * router_z).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    found = [result.column(name)[0] for name in ("z_loss", "router_z_loss", "grad_norm")]
    assert found == pytest.approx([z_loss.item(), router_z.item() / 2, norm.item()], rel=1e-5)


@pytest.mark.nightly
def test_maxtext_reports_the_same_as_megatron_for_layers_that_it_scans_twice(train):
    settings = (
        "model=gemma4_26B model.init=portable model.num_layers=6 model.num_heads=4 model.num_kv_heads=2 "
        "model.head_dim=8 model.window=5 model.global_attention='{head_dim: 16, num_kv_heads: 1}' "
        "model.moe='{experts: 4, top_k: 2, ffn_hidden_size: 16, shared_ffn_hidden_size: 48, z_loss: 0.1}' "
        "train.z_loss=0.1 train.steps=1 eval.steps=0 log.layers_every=1 optimizer.lr=1e-3"
    )
    ours, theirs = (train(settings, backend=backend) for backend in ("maxtext", "megatron"))
    for name in ("z_loss", "router_z_loss", "grad_norm"):
        assert ours.column(name) == pytest.approx(theirs.column(name), rel=1e-4)
    for name in ("weight_norm", "grad_norm"):
        assert ours.column(name, "layers")[0] == pytest.approx(theirs.column(name, "layers")[0], rel=1e-4)
    assert ours.column("expert_load", "layers") == theirs.column("expert_load", "layers")
