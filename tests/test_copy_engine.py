"""`parallel.copy_engine_gather` without a GPU. The copies themselves run in `test_nccl.py`."""

import pytest
from harness.oracle import assert_follows, replay

pytestmark = pytest.mark.parametrize("backend", ["megatron", "titan"])

KEY = "parallel.copy_engine_gather=true"


@pytest.mark.e2e
@pytest.mark.slow
def test_gloo_gathers_in_its_place_and_the_run_says_so(train, backend):
    run = train(f"{KEY} launch.processes=2 train.steps=4", backend=backend)
    assert "copy_engine_gather has no effect, because this run is on the CPU" in run.out + run.err
    assert_follows(run, replay(run))


def test_weights_that_are_split_over_nodes_are_refused(primus, backend):
    check = f"config check model=tiny launch.device=gpu launch.nodes=2 launch.processes=2 {KEY}"
    refused = primus(check, backend)
    assert (refused.code, "Lower parallel.shard_ranks" in refused.err) == (2, True), refused.err
    assert primus(f"{check} parallel.shard_ranks=2", backend).code == 0
