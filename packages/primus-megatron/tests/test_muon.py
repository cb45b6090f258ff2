"""`optimizer.name: muon`, through Megatron's own path."""

import pytest
import torch
from harness.oracle import open_model, replay

pytestmark = pytest.mark.e2e


@pytest.mark.nightly
def test_a_step_moves_a_matrix_along_an_orthogonal_update(train, primus):
    def spread(settings):
        """The ratio of the update's largest singular value to its smallest."""
        run = train(f"{settings} train.steps=1 optimizer.weight_decay=0")
        replay(run)
        primus(f"export {run.folder} --to {run.folder}/out")
        before, after = (
            open_model(run.folder / name).model.layers[0].mlp.down_proj.weight for name in ("oracle", "out")
        )
        values = torch.linalg.svdvals(after - before)
        return values[0] / values[-1]

    assert spread("optimizer.name=muon muon_num_ns_steps=10") < 2
    assert spread("optimizer.name=adamw") > 5


@pytest.mark.nightly
def test_muon_on_two_ranks_follows_one_and_resumes(train):
    settings = "optimizer.name=muon optimizer.decay_steps=10 muon_fp32_matmul_prec=high"
    whole = train(settings)
    train(f"{settings} launch.processes=2 train.steps=5", output="halves")
    assert "optimizer.name" in train("launch.processes=2", output="halves", code=2).err
    resumed = train(f"{settings} launch.processes=2", output="halves")
    assert resumed.column("loss") == pytest.approx(whole.column("loss")[5:], abs=1e-4)
