"""The time-out reaches PyTorch's store, and the groups that are made without one."""

from datetime import timedelta
from types import SimpleNamespace

from torch.distributed import Backend, distributed_c10d

from primus_core.pytorch import rendezvous_store


def test_the_store_and_every_group_wait_as_long_as_the_plan_says(tmp_path, monkeypatch):
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):  # so that they are put back
        monkeypatch.setattr(distributed_c10d, name, getattr(distributed_c10d, name))
    plan = SimpleNamespace(layout=SimpleNamespace(world_size=1))
    store = rendezvous_store(
        SimpleNamespace(plan=plan, rendezvous_file=tmp_path / "store"), timedelta(minutes=77)
    )
    defaults = [distributed_c10d._get_default_timeout(each) for each in (Backend.GLOO, Backend.NCCL)]
    assert [store.timeout, *defaults] == [timedelta(minutes=77)] * 3
