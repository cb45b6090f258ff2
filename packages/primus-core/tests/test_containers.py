"""Containers, and the GPUs that a node has. No container engine or GPU runs here: both are stand-ins."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from harness.commands import curve, wait_for
from harness.toy_backend import losses

from primus_core import ConfigError, load_experiment
from primus_core.cluster import machine
from primus_core.cluster.launcher import find_launcher, sized
from primus_core.hardware import hardware_for_card
from primus_core.launch import devices
from primus_core.launch.environment import worker_environment
from primus_core.launch.planning import world_size

AWKWARD = "Et*1|t*2 $(touch pwned) `id` 'a' \"b\"\n#SBATCH --x ; %j"
MI300X, RYZEN = (0x74A1, 90402), (0x164E, 100306)
# As Docker does, it gives the command only the variables that it is told to, and not as its own child would
# have them: the command outlives this client, and only its input closes.
DOCKER = f"""#!{sys.executable}
import os, subprocess, sys
image = sys.argv.index("own")
names = [each[6:].partition("=") for each in sys.argv[:image] if each.startswith("--env=")]
env = {{name: value or os.environ[name] for name, _, value in names if value or name in os.environ}}
env |= {{name: os.environ[name] for name in ("PYTHONPATH", "TEST_OWNER")}}
stdin = subprocess.PIPE if "--interactive" in sys.argv else subprocess.DEVNULL
command = subprocess.Popen([sys.executable, *sys.argv[image + 2 :]], env=env, stdin=stdin, start_new_session=True)
sys.exit(command.wait())
"""


@pytest.fixture
def node(workdir, monkeypatch):
    """Lays out /sys and /dev as ROCm's driver does, with a CPU as its first node."""

    def make(cards, **variables):
        (workdir / "dev/dri").mkdir(parents=True)
        (workdir / "dev/kfd").touch()
        for index, (device, target) in enumerate([(0, 0), *cards]):
            (folder := workdir / "nodes" / str(index)).mkdir(parents=True)
            facts = f"simd_count {device and 4}\ndevice_id {device}\ngfx_target_version {target}\n"
            (folder / "properties").write_text(f"{facts}drm_render_minor {127 + index}\n")
            (workdir / f"dev/dri/renderD{127 + index}").touch()
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    for name in [name for name in os.environ if name.startswith("SLURM_") or name in machine.VISIBLE]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(machine, "_AMD_NODES", workdir / "nodes")
    monkeypatch.setattr(machine, "_nvidia", lambda: None)
    monkeypatch.setattr(devices, "DEV", Path("dev"))
    return make


@pytest.mark.parametrize(
    ("device", "name", "peak"),
    [(0x74B5, "MI300X", 1307), (0x74B9, "MI325X", 1307), (0x74A0, "MI300A", None), (0x74A2, "MI308X", None)],
)
def test_amd_cards_are_known_by_their_ids(node, device, name, peak):
    node([(device, 90402)])
    assert machine.find_machine(load_experiment()).name == f"AMD {name}"
    assert getattr(hardware_for_card(f"AMD {name}"), "bf16_tflops", None) == peak


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H800 PCIe", None),
        ("NVIDIA GH200 480GB", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100-PCIE-40GB", "A100 PCIe 40GB"),
    ],
)
def test_a_card_is_never_rated_as_another(name, card):
    assert getattr(hardware_for_card(name), "card", None) == card


def test_integrated_graphics_are_passed_over(node, monkeypatch):
    node([RYZEN, MI300X])
    experiment = load_experiment()
    found = machine.find_machine(experiment)
    assert (found.name, found.gpus) == ("AMD MI300X", 1)
    assert worker_environment(experiment, found, 1, {})["HIP_VISIBLE_DEVICES"] == "1"
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    assert machine.find_machine(experiment).device == "cpu"


def test_srun_may_bind_one_gpu_to_each_task(node):
    step = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 1, "SLURM_STEP_NODELIST": "a"}
    task = {"SLURM_STEP_NUM_TASKS": 8, "SLURM_PROCID": 3, "SLURM_LOCALID": 3, "SLURM_GPUS_PER_TASK": 1}
    node([MI300X] * 8, **step, **task, ROCR_VISIBLE_DEVICES=3, CUDA_VISIBLE_DEVICES=0)
    experiment = sized(load_experiment())
    assert world_size(experiment, machine.find_machine(experiment)) == 8
    assert (find_launcher(experiment).index, find_launcher(experiment).local_rank) == (3, 0)


def test_a_container_gets_the_devices_of_the_node_that_it_starts_on(node):
    node([MI300X] * 2)
    flags = devices.device_flags("docker", "auto")
    assert {"--device=dev/kfd", "--device=dev/dri", f"--group-add={os.getegid()}"} <= set(flags)
    assert "--group-add=keep-groups" in devices.device_flags("podman", "amd")
    assert devices.device_flags("apptainer", "auto") == ["--rocm"]
    assert "--gpus=all" in devices.device_flags("docker", "nvidia")
    assert devices.device_flags("docker", "none") == []
    Path("dev/infiniband").mkdir()
    assert devices.device_flags("docker", "none") == ["--device=dev/infiniband"]


def test_under_slurm_a_container_gets_only_the_jobs_gpus(node, monkeypatch):
    node([MI300X] * 12, SLURM_JOB_ID=1, SLURM_STEP_GPUS="2,10", ROCR_VISIBLE_DEVICES="2,10")
    assert devices.device_flags("docker", "nvidia") == ['--gpus="device=2,10"']
    cards = [flag for flag in devices.device_flags("docker", "amd") if "dri" in flag]
    assert cards == ["--device=dev/dri/renderD130", "--device=dev/dri/renderD138"]
    monkeypatch.delenv("SLURM_STEP_GPUS")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "")
    with pytest.raises(ConfigError, match="Slurm gave this job no GPU"):
        devices.device_flags("docker", "nvidia")


def flags_of(primus, settings):
    done = primus(f"train --dry-run launch.container.image=own launch.mode=slurm {settings}")
    assert done.code == 0, done.err
    words = shlex.split(next(line for line in done.out.splitlines() if line.startswith("srun ")))
    return set(words[: words.index("own")])


def test_a_bare_user_id_gets_a_name_and_a_home(primus):
    def named(flags):
        return {flag.split("=")[1] for flag in flags if flag.startswith("--env=")} & {"USER", "HOME"}

    assert named(flags_of(primus, "launch.container.options=--user=1000")) == {"USER", "HOME"}
    assert not named(flags_of(primus, ""))


def test_a_mounted_hub_snapshot_keeps_its_files_and_a_mounted_cache_is_used(
    primus, tmp_path_factory, monkeypatch
):
    home = tmp_path_factory.mktemp("huggingface")
    (snapshot := home / "hub/models--a--b/snapshots/1").mkdir(parents=True)
    (blobs := home / "hub/models--a--b/blobs").mkdir()
    (blobs / "0").write_text("Some text.")
    (snapshot / "a.txt").symlink_to("../../blobs/0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home / "hub"))
    assert f"--volume={blobs}:{blobs}" in flags_of(primus, f"data.files={snapshot}/a.txt")
    assert f"--volume={blobs}:/blobs:ro" in flags_of(primus, f"launch.container.mounts={snapshot}:/model")
    assert "--env=HF_HUB_CACHE=/hf/hub" in flags_of(primus, f"launch.container.mounts={home}:/hf")
    assert f"--bind={home}:/hf:ro" in flags_of(
        primus, f"launch.container.mounts={home}:/hf:ro launch.container.runtime=apptainer"
    )


@pytest.fixture
def docker(cli, workdir):
    (workdir / "docker").write_text(DOCKER)
    (workdir / "docker").chmod(0o755)
    cli.env["PATH"] = f"{workdir}:{os.environ['PATH']}"
    return "train toy.yaml --output run launch.container.image=own"


@pytest.mark.e2e
@pytest.mark.slow
def test_text_secrets_and_the_exit_code_cross_a_containers_edge(cli, docker):
    line = f"{docker} env.TOY_TEXT=${{OUTSIDE}} env.MY_TOKEN=hush"
    option = "launch.container.options=--env=TOY_FAULT=raise 0 5"
    assert "rank 0: ValueError" in cli(line, option, OUTSIDE=AWKWARD).ends(1).err
    assert curve() == losses(4, ranks=1)
    assert AWKWARD in Path("run/logs/rank-0.log").read_text()
    assert "TOY_TEXT: ${OUTSIDE}" in Path("run/experiment.yaml").read_text()
    assert not Path("pwned").exists()
    assert not any("hush" in path.read_text() for path in Path("run").rglob("*") if path.is_file())
    assert "docker is not on PATH" in cli(line, OUTSIDE="", PATH="").ends(1).err


@pytest.mark.e2e
@pytest.mark.nightly
def test_a_container_ends_when_its_client_is_killed(cli, docker):
    run = cli(docker, "env.TOY_FAULT=hang 0 3")
    run.until(Path("run/fault").exists)
    assert len(cli.left_behind()) == 3  # the client, the launcher and a rank
    run.process.kill()
    wait_for(lambda: not cli.left_behind(), 30)
