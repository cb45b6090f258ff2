"""The all-to-all that a shared expert runs beside. test_families.py checks its numbers on two ranks."""

import pytest
import torch

from primus_kernels.layers.exchange import Exchange


@pytest.fixture
def group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def test_other_work_runs_while_the_rows_travel_in_both_directions(group):
    order = []

    class Watched(Exchange):
        def send(self, rows, *, back):
            order.append("send")
            return super().send(rows, back=back)

        def wait(self):
            order.append("wait")
            return super().wait()

    rows, exchange = torch.arange(6.0).view(3, 2).requires_grad_(), Watched(group, [3], [3])
    link = exchange.start(rows * 2)
    other = rows.square()
    order.append("work")
    other.grad_fn.register_prehook(lambda grads: order.append("work"))
    (3 * exchange.finish(link) + other).sum().backward()
    assert order == ["send", "work", "wait"] * 2
    assert torch.equal(rows.grad, 6 + 2 * rows.detach())
