"""A job's place, its environment, and what Slurm and containers are asked to run."""

import os
import shlex
from pathlib import Path

import pytest

from primus_core import ConfigError, load_experiment
from primus_core.backend import Machine
from primus_core.cluster.launcher import Launcher, find_launcher, first_host, sized
from primus_core.launch import environment

SRUN = "SLURM_JOB_ID=12 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=4 SLURM_STEP_NODELIST=gpu[008-010],login2"
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=7"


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
    ("variables", "size", "launcher"),
    [
        ("", (1, None), Launcher()),
        ("NNODES=2 NODE_RANK=1 GPUS_PER_NODE=8 MASTER_ADDR=a MASTER_PORT=7", (2, 8), Launcher(1, 2, "a", 7)),
        ("PET_NNODES=3 PET_NODE_RANK=2 RANK=2 WORLD_SIZE=24 MASTER_ADDR=a", (3, None), Launcher(2, 3, "a")),
        (
            "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=a PET_MASTER_PORT=7",
            (2, None),
            Launcher(1, 2, "a", 7),
        ),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3", (4, None), Launcher(3, 4, "gpu008", 20012)),
        (
            f"{SRUN} SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=3 SLURM_LOCALID=1",
            (4, 2),
            Launcher(3, 8, "gpu008", 20012, 1),
        ),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 {TORCHRUN}", (2, 4), Launcher(5, 8, "a", 7, 1)),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=4294967290", (1, None), Launcher()),
    ],
    ids=[
        "alone",
        "named",
        "kubernetes",
        "kubeflow trainer",
        "srun",
        "srun for each rank",
        "torchrun over srun",
        "salloc's shell",
    ],
)
def test_a_launcher_finds_its_rank(given, variables, size, launcher):
    given(variables)
    experiment = sized(load_experiment())
    assert (experiment.launch.nodes, experiment.launch.processes) == size
    assert find_launcher(experiment) == launcher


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
        find_launcher(sized(load_experiment(None, overrides)))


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
        "TRITON_CACHE_DIR",
        "TORCH_FORCE_WEIGHTS_ONLY_LOAD",
    }


def test_ainic_gets_its_transport_and_each_node_its_own_caches(given, monkeypatch):
    def variables(node):
        monkeypatch.setattr("platform.node", lambda: node)
        machine = Machine("gpu", "amd", "AMD MI300X", 8)
        return environment.worker_environment(load_experiment(None, ["launch.nodes=2"]), machine, 8, {})

    assert "RCCL_AINIC_ROCE" not in variables("a")
    given("USING_AINIC=1 PRIMUS_HIPBLASLT_TUNING=1")
    first, second = variables("a"), variables("b")
    assert (first["RCCL_AINIC_ROCE"], first["NCCL_NET_PLUGIN"], first["NCCL_IB_TC"]) == ("1", "none", "104")
    differing = {name for name in first if first[name] != second[name]}
    assert differing == {"TRITON_CACHE_DIR", "PYTORCH_TUNABLEOP_FILENAME"}
    given("RCCL_AINIC_ROCE=0")
    assert variables("a")["NCCL_NET_PLUGIN"] == "librccl-anp.so"


@pytest.mark.parametrize(
    ("options", "memory"),
    [
        ("", ["--mem=0"]),
        ("launch.slurm.cpus=4", []),
        ("launch.slurm.options=--mem-per-gpu=9G", ["--mem-per-gpu=9G"]),
    ],
)
def test_a_dry_run_shows_the_job_and_writes_nothing(given, primus, workdir, options, memory):
    done = primus(f"train --dry-run --output 'a b%j' launch.mode=slurm launch.slurm.time=4:00:00 {options}")
    assert done.code == 0, done.err
    words = shlex.split(done.out.splitlines()[-1])
    wanted = {"sbatch", "--time=4:00:00", "--signal=USR1@300", "--requeue"}
    assert wanted | {f"--output={workdir}/a b%%j/logs/slurm-%j.log"} <= set(words)
    assert [word for word in words if word.startswith("--mem")] == memory
    assert not list(workdir.iterdir())


@pytest.mark.parametrize(("hang", "least"), [(5, 1800), (7200, 7200), (0, 20 * 86400)])
@pytest.mark.parametrize("backend", ["megatron", "titan", "maxtext"])
def test_no_engine_gives_up_before_the_hang_timeout(given, primus, backend, hang, least):
    plan = primus(f"train --dry-run launch.device=cpu launch.hang_timeout={hang}", backend).json()
    seconds = [v * (60 if "minutes" in k else 1) for k, v in plan["native"].items() if "timeout" in k]
    assert seconds
    assert all(least < each < 2**31 / 1000 for each in seconds)


def test_a_layout_that_cannot_run_is_refused_before_it_queues(given, primus):
    done = primus("train launch.mode=slurm launch.nodes=3 launch.processes=1 parallel.tensor=2")
    assert (done.code, "needs a multiple of 2" in done.err) == (2, True)
