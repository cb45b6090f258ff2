"""A job's place, its environment, and what Slurm and containers are asked to run."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from harness.commands import curve
from harness.toy_backend import losses

from primus_core import ConfigError, load_experiment
from primus_core.backend import Machine
from primus_core.launch import environment
from primus_core.launch.place import Place, find_place, first_host, sized

SRUN = "SLURM_JOB_ID=12 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=4 SLURM_STEP_NODELIST=gpu[008-010],login2"
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=7"
AWKWARD = "Et*1|t*2 $(touch pwned) `id` 'a' \"b\"\n#SBATCH --x ; %j"


@pytest.fixture
def given(workdir, monkeypatch):
    def apply(variables):
        for name, _, value in (each.partition("=") for each in variables.split()):
            monkeypatch.setenv(name, value)

    for name in [name for name in os.environ if name.startswith(("SLURM_", "NCCL_", "HSA_", "GLOO_"))]:
        monkeypatch.delenv(name)
    return apply


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[008-010],login2", "gpu008"), ("b,a", "b"), ("r[2,4]n[07-09]-ib,x", "r2n07-ib"), ("n[5,1]", "n5")],
)
def test_the_master_is_the_first_of_the_node_list(hosts, first):
    assert first_host(hosts) == first


@pytest.mark.parametrize(
    ("variables", "size", "place"),
    [
        ("", (1, None), Place()),
        ("NNODES=2 NODE_RANK=1 GPUS_PER_NODE=8 MASTER_ADDR=a MASTER_PORT=7", (2, 8), Place(1, 2, "a", 7)),
        ("PET_NNODES=3 PET_NODE_RANK=2 RANK=2 WORLD_SIZE=24 MASTER_ADDR=a", (3, None), Place(2, 3, "a")),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3", (4, None), Place(3, 4, "gpu008", 20012)),
        (
            f"{SRUN} SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=3 SLURM_LOCALID=1",
            (4, 2),
            Place(3, 8, "gpu008", 20012, 1),
        ),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 {TORCHRUN}", (2, 4), Place(5, 8, "a", 7, 1)),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=4294967290", (1, None), Place()),
    ],
    ids=[
        "alone",
        "named",
        "kubernetes",
        "srun",
        "srun for each rank",
        "torchrun over srun",
        "salloc's shell",
    ],
)
def test_place(given, variables, size, place):
    given(variables)
    experiment = sized(load_experiment())
    assert (experiment.launch.nodes, experiment.launch.processes) == size
    assert find_place(experiment) == place


@pytest.mark.parametrize(
    ("variables", "overrides", "message"),
    [
        ("NNODES=two", [], "NNODES: expected a whole number"),
        ("", ["launch.nodes=2"], "2 nodes need `launch.mode: slurm`"),
        ("NNODES=2 NODE_RANK=2", [], "count from 0"),
        ("NNODES=2 NODE_RANK=1", [], "MASTER_ADDR is not set"),
        (TORCHRUN, ["launch.processes=2"], "torchrun started this job with 4"),
        ("", ["launch.slurm.time=4h"], "expected minutes"),
        ("", ["launch.slurm.time=4:00"], "would stop as soon as it starts"),
        ("", ["launch.container.runtime=podman"], "launch.container.image needs a value"),
    ],
)
def test_a_wrong_job_is_refused(given, variables, overrides, message):
    given(variables)
    with pytest.raises(ConfigError, match=message):
        find_place(sized(load_experiment(None, overrides)))


def test_a_variable_is_stronger_than_the_file_and_weaker_than_a_flag(given):
    given("GPUS_PER_NODE=4")
    Path("a.yaml").write_text("launch: {processes: 2}")
    experiment = sized(load_experiment("a.yaml"))
    assert experiment.launch.processes == 4
    assert experiment._notes == ["GPUS_PER_NODE=4 replaces launch.processes 2 (a.yaml:1)"]
    assert sized(load_experiment("a.yaml", ["launch.processes=1"])).launch.processes == 1


def test_defaults_follow_the_hardware_and_yield_to_the_user(given, monkeypatch, workdir):
    def variables(vendor, name, *overrides):
        return environment.worker_environment(
            load_experiment(None, overrides), Machine("gpu", vendor, name, 8), 8, {}
        )

    (workdir / "ionic_0").mkdir()
    monkeypatch.setattr(environment, "RDMA_DEVICES", workdir)
    assert "PYTORCH_TUNABLEOP_ENABLED" not in variables("amd", "AMD MI300X")
    given("HSA_ENABLE_SDMA=0 NCCL_IB_GID_INDEX=3 PRIMUS_HIPBLASLT_TUNING=1")
    amd = variables("amd", "AMD MI300X", "launch.nodes=2", "env.NCCL_IB_GID_INDEX=5")
    assert (amd["HSA_NO_SCRATCH_RECLAIM"], amd["HSA_ENABLE_SDMA"], amd["NCCL_IB_GID_INDEX"]) == (
        "1",
        "0",
        "5",
    )
    assert (
        amd["PYTORCH_TUNABLEOP_ENABLED"] == amd["NCCL_IB_USE_INLINE"] == amd["HIP_FORCE_DEV_KERNARG"] == "1"
    )
    assert "NCCL_SOCKET_IFNAME" not in amd
    exact = variables("amd", "AMD MI355X", "train.deterministic=true")
    assert (exact["NCCL_ALGO"], exact["NCCL_SOCKET_IFNAME"]) == ("Ring", "lo")
    assert not {"PYTORCH_TUNABLEOP_ENABLED", "NCCL_IB_USE_INLINE", "HIP_FORCE_DEV_KERNARG"} & exact.keys()
    assert set(variables("nvidia", "H100", "launch.nodes=2")) == {
        "OMP_NUM_THREADS",
        "NCCL_DEBUG",
        "TORCH_FORCE_WEIGHTS_ONLY_LOAD",
    }


@pytest.mark.parametrize(
    ("runtime", "vendor", "flags"),
    [
        (
            "docker",
            "nvidia",
            {"--gpus=all", "--env=HF_TOKEN", "--env=SLURM_PROCID", "--volume=/data:/data:ro"},
        ),
        ("docker", "amd", {"--device=/dev/kfd", "--device=/dev/dri", "--ipc=host", "--network=host"}),
        ("podman", "nvidia", {"--device=nvidia.com/gpu=all"}),
        ("podman", "amd", {"--device=/dev/kfd", "--group-add=keep-groups"}),
        ("apptainer", "nvidia", {"--nv", "--bind=/data:/data:ro"}),
        ("apptainer", "amd", {"--rocm"}),
    ],
)
def test_a_dry_run_shows_the_job_and_no_secret(given, primus, workdir, runtime, vendor, flags):
    Path("job.yaml").write_text(f"""
        backend: titan
        env: {{HF_TOKEN: hush1}}
        launch:
          mode: slurm
          nodes: 2
          slurm: {{time: 4:00:00, options: --qos=high}}
          container: {{image: own, runtime: {runtime}, vendor: {vendor}, mounts: "/data:/data:ro"}}
    """)
    done = primus("train job.yaml --dry-run --output 'a b%j'")
    assert done.code == 0, done.err
    assert "hush" not in done.out
    lines = done.out.splitlines()
    step = shlex.split(next(line for line in lines if line.startswith("srun ")))
    assert flags | {"--nodes=2", runtime} <= set(step[: step.index("own")])
    wanted = {"sbatch", "--time=4:00:00", "--qos=high", "--signal=USR1@300", "--exclusive", "--requeue"}
    assert wanted | {f"--output={workdir}/a b%%j/logs/slurm-%j.log"} <= set(shlex.split(lines[-1]))
    assert [path.name for path in workdir.iterdir()] == ["job.yaml"]


def test_a_secret_among_a_runtimes_options_is_refused(given, primus):
    done = primus("train --dry-run launch.container.image=own launch.container.options=--env=API_KEY=hush")
    assert "Give API_KEY under `env`" in done.err
    assert "hush" not in done.out + done.err


def test_a_layout_that_cannot_run_is_refused_before_it_queues(given, primus):
    done = primus("train launch.mode=slurm launch.nodes=3 launch.processes=1 parallel.tensor=2")
    assert (done.code, "needs a multiple of 2" in done.err) == (2, True)


@pytest.mark.e2e
def test_text_secrets_and_the_exit_code_cross_a_containers_edge(cli, workdir):
    """No engine runs in CI. This stand-in gives the command only the variables that it is told to."""
    (docker := workdir / "docker").write_text(f"""#!{sys.executable}
import os, sys
image = sys.argv.index("own")
names = [each[6:].partition("=") for each in sys.argv[:image] if each.startswith("--env=")]
env = {{name: value or os.environ[name] for name, _, value in names if value or name in os.environ}}
os.execve(sys.executable, [sys.executable, *sys.argv[image + 2 :]], env | {{"PYTHONPATH": "site"}})
""")
    docker.chmod(0o755)
    line = "train toy.yaml --output run launch.container.image=own env.TOY_TEXT=${OUTSIDE} env.MY_TOKEN=hush"
    variables = {"PATH": f"{workdir}:{os.environ['PATH']}", "OUTSIDE": AWKWARD}
    assert "rank 0: ValueError" in cli(line, "env.TOY_FAULT=raise 0 5", **variables).ends(1).err
    assert curve() == losses(4, ranks=1)
    assert AWKWARD in Path("run/logs/rank-0.log").read_text()
    assert not Path("pwned").exists()
    assert not any("hush" in path.read_text() for path in Path("run").rglob("*") if path.is_file())
    assert "docker is not on PATH" in cli(line, OUTSIDE="", PATH="").ends(1).err
