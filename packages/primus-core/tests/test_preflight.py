"""`primus preflight`."""

import json
from pathlib import Path

import pytest

from primus_core.backend import Machine
from primus_core.preflight import gpus, network, peers

GEMM = {"op": "gemm", "m": 1000, "n": 1000, "k": 500}


def by_name(checks):
    return {check.name: check for check in checks}


def cards(*numa_nodes, **other):
    plain = {"name": "H100", "used": 0, "processes": 0, "driver": "1"}
    return [gpus.Gpu(**plain | other, numa_node=node) for node in numa_nodes]


@pytest.mark.parametrize(
    ("places", "status"),
    [("00001111", "pass"), ("00000001", "warn"), ("00000000", "warn"), ("11335577", "pass"), ("0", "pass")],
)
def test_numa_balance_goes_by_the_count_on_each_node(places, status):
    assert by_name(gpus.check_gpus(cards(*map(int, places)), numa_nodes=8))["numa"].status == status


def test_mixed_and_busy_gpus_warn():
    found = by_name(gpus.check_gpus(cards(0) + cards(1, name="A100", used=2**33), 2))
    assert (found["gpu models"].status, found["gpu models"].found) == ("warn", "1 x H100, 1 x A100")
    assert found["gpus idle"].found.startswith("GPU 1 has")
    assert gpus.check_count(Machine("gpu", "nvidia", "H100", 7), 8, "auto").status == "fail"


def test_only_the_slow_node_fails():
    seconds = {"a": [1e-3, 1e-3], "b": [1.1e-3, 1e-3], "c": [1e-3, 2e-3]}
    timings = [(node, {"seconds": [5, each]}) for node, ranks in seconds.items() for each in ranks]
    found = list(peers.check_rate("gemm", GEMM, [*timings, ("d", {"error": "ECC"})], gpu=True))
    assert {check.node: check.status for check in found} == {
        "a": "pass",
        "b": "pass",
        "c": "fail",
        "d": "fail",
    }
    assert found[-1].found == "0.5 TFLOP/s, 50% of its peers' median"


def test_the_node_with_other_versions_fails():
    usual = {"torch": "2", "driver": "5"}
    facts = {"a": usual | {"torch": "1"}, "b": usual, "c": usual, "d": usual | {"driver": "6"}}
    found = list(peers.check_alike(facts))
    assert [check.status for check in found] == ["fail", "pass", "pass", "warn"]
    assert found[0].found == "torch is 1, not 2"


@pytest.mark.parametrize(
    ("hca", "status"),
    [("", "pass"), ("mlx5", "pass"), ("=mlx5_1:1", "fail"), ("^mlx5_1", "pass"), ("=mlx5", "fail")],
)
def test_rdma_ports(tmp_path, hca, status):
    for name, state in (("mlx5_0", "4: ACTIVE\n"), ("mlx5_1", "1: DOWN\n")):
        (port := tmp_path / name / "ports/1").mkdir(parents=True)
        (port / "state").write_text(state)
        (port / "rate").write_text("400 Gb/sec (4X NDR)\n")
    (check,) = network.check_rdma(tmp_path, tmp_path / "not passed in", {}, needed=True)
    assert (check.status, "Pass it into the container" in check.remedy) == ("fail", True)
    (tmp_path / "uverbs0").touch()
    (check,) = network.check_rdma(tmp_path, tmp_path, {"NCCL_IB_HCA": hca}, needed=True)
    assert (check.status, check.found) == (status, "1 of 2 ports active at 400 Gb/sec")


def test_a_file_that_cannot_run_fails_with_remedies(primus):
    Path("file").touch()
    Path("big.yaml").write_text("{model: llama3.1_405B, data: {files: lost.txt}, output: file/run}")
    done = primus("preflight big.yaml --quick --json launch.device=cpu env.GLOO_SOCKET_IFNAME=none0")
    found = json.loads(done.out)
    failed = {check["name"]: check["remedy"] for check in found["checks"] if check["status"] == "fail"}
    assert (done.code, found["status"], found["exclude"]) == (1, "fail", [])
    assert failed.keys() == {"data", "output", "model fits", "interfaces"}
    assert all(failed.values())
    table = primus("preflight big.yaml --quick --markdown --output run").out
    assert "| fail | output |" in table
    assert "checkpoint(s) need about 4,535.8 GiB" in table  # 12 bytes for each parameter


def test_a_warning_fails_only_when_strict(primus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = primus("preflight --quick")
    assert (done.code, "Training will use the CPU" in done.out) == (0, True)
    assert primus("preflight --quick --strict").code == 1


@pytest.mark.e2e
@pytest.mark.slow
def test_rates_are_measured(cli):
    found = json.loads(cli("preflight toy.yaml --json").ends().out)
    rates = {check["name"]: check["found"].split() for check in found["checks"]}
    assert 0.001 < float(rates["gemm"][0]) < 20
    assert rates["memory copy"][1] == "GB/s"


@pytest.mark.e2e
@pytest.mark.nightly
def test_two_nodes_are_measured_and_the_one_without_the_data_fails(cli):
    cli.nodes("", count=0)
    line, job = (
        "preflight toy.yaml --json data.mock=false data.files=${TEXT}",
        {"NNODES": 2, "MASTER_ADDR": "127.0.0.1"},
    )
    Path("here.txt").write_text("text")
    good = cli(line, NODE_RANK=0, SLURMD_NODENAME="good", TEXT="here.txt", **job)
    bad = cli(line, NODE_RANK=1, SLURMD_NODENAME="bad", TEXT="lost.txt", **job)
    found = json.loads(good.ends(1).out)
    assert not bad.ends(1).out
    checks = {(check["name"], check["node"]): check for check in found["checks"]}
    assert (checks["data", "good"]["status"], checks["data", "bad"]["status"]) == ("pass", "fail")
    for key in (
        ("all-reduce over all nodes", None),
        ("all-to-all over all nodes", None),
        ("point to point", "bad"),
    ):
        assert "GB/s" in checks[key]["found"]
    # On a busy machine, the good node may be the slow one.
    slow = any(check["status"] == "fail" for (_, node), check in checks.items() if node == "good")
    assert found["exclude"] == ([] if slow else ["bad"])
