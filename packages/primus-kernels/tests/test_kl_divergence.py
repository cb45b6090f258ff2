import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, kl_div, pad

from primus_kernels import linear_kl_divergence_into
from primus_kernels._kl_divergence import op


def problem(tokens, vocab, dtype, device, spread=1.0):
    shapes = (tokens, 24), (vocab, 24), (tokens, 40), (vocab, 40)
    operands = [(torch.randn(shape, device=device) * spread / 2).to(dtype) for shape in shapes]
    target = torch.randint(vocab, (tokens,), device=device)
    target[1::4] = -100
    return *operands, target


def capped(logits, cap):
    return cap * (logits / cap).tanh() if cap else logits


def exact(hidden, weight, teacher_hidden, teacher_weight, target, temperature=1.0, label_weight=0.0, **caps):
    hidden, weight = (each.double().requires_grad_() for each in (hidden, weight))
    logits, teachers = hidden @ weight.T, teacher_hidden.double() @ teacher_weight.double().T
    logits, teachers = capped(logits, caps.get("softcap")), capped(teachers, caps.get("teacher_softcap"))
    q, p = ((each[target != -100] / temperature).log_softmax(1) for each in (logits, teachers))
    kl, labels = (
        kl_div(q, p, reduction="sum", log_target=True),
        cross_entropy(logits, target, reduction="sum"),
    )
    loss = (1 - label_weight) * temperature**2 * kl + label_weight * labels
    return kl, labels, *torch.autograd.grad(loss, [hidden, weight])


@pytest.mark.parametrize(
    ("vocab", "dtype", "spread", "options"),
    [
        (1100, torch.float32, 1, {}),
        (77, torch.float32, 1, {"temperature": 2.5, "label_weight": 0.3}),
        (77, torch.float32, 8, {"temperature": 0.5}),
        (77, torch.float32, 2, {"label_weight": 0.3, "softcap": 5.0, "teacher_softcap": 3.0}),
        (256, torch.float16, 1, {"label_weight": 0.5}),
        pytest.param(128256, torch.bfloat16, 0.7, {"temperature": 2.0}, marks=pytest.mark.gpu),
        pytest.param(50257, torch.bfloat16, 0.7, {"label_weight": 0.1}, marks=pytest.mark.gpu),
    ],
)
def test_matches_fp64_in_chunks_and_beside_padding(
    vocab, dtype, spread, options, impl, device, assert_close, monkeypatch
):
    monkeypatch.setattr(op, "_MOST_ROWS", 4)
    hidden, weight, *rest = problem(9, vocab, dtype, device, spread)
    total = torch.zeros(vocab + 5, 24, device=device)
    for _ in range(2):
        found = linear_kl_divergence_into(
            hidden, pad(weight, (0, 0, 0, 5), value=9), *rest, total, **options, vocab_size=vocab, impl=impl
        )
    *expected, dweight = exact(hidden, weight, *rest, **options)
    tolerance = {torch.float32: 1e-5 * spread, torch.float16: 2e-3, torch.bfloat16: 8e-3}[dtype]
    for actual, wanted in zip([*found, total], [*expected, 2 * pad(dweight, (0, 0, 0, 5))], strict=True):
        assert_close(actual, wanted, tolerance)


def test_without_a_buffer_only_what_is_asked_for_is_found(impl, device, assert_close):
    inputs = problem(5, 70, torch.float32, device)
    kl, _, dhidden, _ = exact(*inputs)
    alone = linear_kl_divergence_into(*inputs, None, impl=impl)
    assert alone[2] is None
    assert_close(alone[0], kl)
    assert_close(linear_kl_divergence_into(*inputs, None, hidden_grad=True, impl=impl)[2], dhidden)


def test_no_tokens_give_zero(device):
    total = torch.zeros(70, 24, device=device)
    kl, labels, dhidden = linear_kl_divergence_into(
        *problem(0, 70, torch.float32, device), total, impl="triton"
    )
    assert (kl.item(), labels.item(), dhidden.shape, total.any().item()) == (0, 0, (0, 24), False)


def test_a_teacher_with_too_few_rows_is_refused():
    hidden, weight, teacher_hidden, teacher_weight, target = problem(3, 70, torch.float32, "cpu")
    with pytest.raises(ValueError, match="teacher_weight needs 70 rows, and has 69"):
        linear_kl_divergence_into(hidden, weight, teacher_hidden, teacher_weight[1:], target, None)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks are forked, and run on the CPU")
@pytest.mark.parametrize("implementation", ["reference", "triton"])
def test_a_vocabulary_split_over_ranks_of_which_one_has_only_padding(implementation, tmp_path, assert_close):
    hidden, weight, teacher_hidden, teacher_weight, target = inputs = problem(6, 70, torch.float32, "cpu")
    options = {"temperature": 0.7, "label_weight": 0.2}

    def run(rank):
        torch.set_num_threads(1)  # the parent's thread pool does not survive the fork
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=3)
        own, total = slice(40 * rank, 40 * rank + 40), torch.zeros(40, 24)
        found = linear_kl_divergence_into(
            *(hidden, pad(weight, (0, 0, 0, 50))[own], teacher_hidden, teacher_weight[own], target, total),
            **options | {"vocab_size": 70, "group": dist.group.WORLD, "impl": implementation},
        )
        torch.save((*found, total), tmp_path / f"{rank}.pt")
        dist.barrier()

    torch.multiprocessing.start_processes(run, nprocs=3, start_method="fork")
    kls, labels, dhiddens, totals = zip(
        *(torch.load(tmp_path / f"{rank}.pt") for rank in range(3)), strict=True
    )
    kl, label, dhidden, dweight = exact(*inputs, **options)
    assert_close(torch.stack(kls), kl.expand(3))
    assert_close(torch.stack(labels), label.expand(3))
    assert_close(sum(dhiddens), dhidden)
    assert_close(torch.cat(totals), pad(dweight, (0, 0, 0, 50)))
