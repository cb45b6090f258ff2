"""The all-to-alls that experts run beside. test_expert_layouts.py checks their numbers on two ranks."""

from types import SimpleNamespace

import pytest
import torch

from primus_kernels.layers.exchange import Exchange


@pytest.fixture
def group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def test_each_piece_travels_while_another_is_worked_on_in_both_directions(group):
    order = []

    class Watched(Exchange):
        def _start(self, arriving, leaving, *sizes):
            work = super()._start(arriving, leaving, *sizes)
            order.append(f"send {len(leaving)}")
            return SimpleNamespace(wait=lambda: (order.append(f"wait {len(leaving)}"), work.wait()))

    def square(x, name):
        order.append(name)
        (y := x.square()).grad_fn.register_prehook(lambda grads: order.append(name))
        return y

    rows = torch.arange(6.0).view(3, 2).requires_grad_()
    exchange = Watched(group, [[1], [2]], [[1], [2]])
    link, other = exchange.send(rows * 2), square(rows, "shared")
    links = [exchange.send_back(n, square(exchange.receive(n, link), f"work {n + 1}")) for n in range(2)]
    (exchange.receive_back(links) + other).sum().backward()
    assert ", ".join(order) == (
        "send 1, send 2, shared, wait 1, work 1, send 1, wait 2, work 2, send 2, wait 2, wait 1, "
        "send 2, send 1, wait 2, work 2, send 2, wait 1, work 1, send 1, shared, wait 1, wait 2"
    )
    assert torch.equal(rows.grad, 10 * rows.detach())
