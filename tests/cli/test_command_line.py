"""Flags, launchers' variables, and the command as a real program."""

import json
import sys
from datetime import timedelta
from importlib.metadata import entry_points

import pytest
from harness.programs import attempt, succeed
from harness.ranks import free_port

from lightning_ringstrategy.cli.arguments import parse
from lightning_ringstrategy.cli.location import locations
from lightning_ringstrategy.cli.main import main
from lightning_ringstrategy.options import resolve


@pytest.fixture
def environment(monkeypatch):
    for name in "RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT":
        monkeypatch.delenv(name, raising=False)

    def export(text):
        for pair in text.split():
            monkeypatch.setenv(*pair.split("="))

    return export


def test_a_flag_beats_the_environment_which_beats_the_commands_default(environment):
    environment(
        "LIGHTNING_RING_TRANSPORT=shm LIGHTNING_RING_TIMEOUT=7 LIGHTNING_RING_TOPOLOGY=ring"
    )
    words = "doctor --transport TCP --interfaces eth0,10.0.1.0/24 --port-range 9-12 --advertise a"
    assert vars(resolve(parse([*words.split(), "--trust-network"]).options)) == {
        "transport": "tcp",
        "topology": "ring",
        "interfaces": ("eth0", "10.0.1.0/24"),
        "port_range": "9-12",
        "advertise": "a",
        "trust_network": True,
        "timeout": timedelta(seconds=7),
        "peer_timeout": timedelta(seconds=10),
    }


def test_sizes_are_read_in_any_case_and_sorted():
    sizes = parse(["bench", "--sizes", "1m, 64,4KiB,4k,2 GB,8B"]).sizes
    assert sizes == [8, 64, 4096, 2**20, 2**31]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("doctor --ranks 0", "--ranks: must be a whole number from 1 to 256"),
        ("doctor --ranks 100000", "from 1 to 256; got '100000'"),
        ("doctor --transport udp", "transport must be one of"),
        ("doctor --timeout nan", "timeout must be"),
        ("doctor --port-range 9-1", "port_range must be"),
        ("bench --sizes 5G", "at most 4G"),
        ("bench --sizes 4K,6", "a multiple of 4 bytes"),
        ("bench --sizes 4K,", "got ''"),
        ("bench --compare mpi", "gloo"),
        ("", "required"),
    ],
)
def test_a_bad_command_line_is_refused_by_name(line, words, capsys):
    with pytest.raises(SystemExit) as caught:
        main(line.split())
    assert caught.value.code == 2
    assert words in capsys.readouterr().err


SRUN = "SLURM_PROCID=5 SLURM_NTASKS=6 SLURM_LOCALID=0 SLURM_STEP_ID=0 SLURM_JOB_ID=1234"
MPIRUN = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=0"
TORCHRUN = "TORCHELASTIC_RUN_ID=x RANK=2 WORLD_SIZE=3 LOCAL_RANK=0"
STORE = "MASTER_ADDR=first MASTER_PORT=77"


@pytest.mark.parametrize(
    ("variables", "ranks", "hosts", "expected", "size", "speakers", "port"),
    [
        (f"{STORE} RANK=1 WORLD_SIZE=3", None, 1, [1], 3, [1], 77),
        (f"{STORE} RANK=0 WORLD_SIZE=1", None, 1, [0], 1, [0], 77),
        (f"{STORE} RANK=0 WORLD_SIZE=1", 2, 1, [0, 1], 2, [0], 77),
        (f"{STORE} {TORCHRUN}", 8, 1, [2], 3, [2], 77),
        (f"{STORE} {MPIRUN}", None, 1, [2], 3, [], 77),
        (f"{SRUN} SLURM_NODELIST=first,second", None, 1, [5], 6, [], 16234),
        ("MASTER_ADDR=first NODE_RANK=1", 2, 3, [2, 3], 6, [2], 29500),
        (f"{STORE} NODE_RANK=1 RANK=1 WORLD_SIZE=3", 2, 3, [2, 3], 6, [2], 77),
        (f"{STORE} NODE_RANK=1 LOCAL_RANK=1", 2, 3, [3], 6, [], 77),
    ],
)
def test_ranks_are_placed_as_a_jobs_would_be(
    variables, ranks, hosts, expected, size, speakers, port, environment
):
    environment(variables)
    found = locations(ranks, hosts)
    assert [place.rank for place in found] == expected
    assert [place.rank for place in found if place.speaks] == speakers
    assert {(p.world_size, p.address, p.port) for p in found} == {(size, "first", port)}


@pytest.mark.parametrize(
    ("variables", "flags", "words"),
    [
        ("", "", "Pass `--ranks 2`"),
        ("RANK=2 WORLD_SIZE=2", "", "RANK=2 must be below WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=http", "", "MASTER_PORT must be a whole number"),
        ("NODE_RANK=1", "--ranks 2", "NODE_RANK=1 must be below --hosts 1"),
        ("LOCAL_RANK=2", "--ranks 2", "LOCAL_RANK=2 must be below --ranks 2"),
        ("LIGHTNING_RING_TOPOLOGY=star", "--ranks 1", "LIGHTNING_RING_TOPOLOGY must be one of"),
    ],
)
def test_a_bad_environment_fails_the_first_step(variables, flags, words, environment, capsys):
    environment(variables)
    assert main(["doctor", "--json", *flags.split()]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["verdict"] == "failed at the environment step"
    assert words in report["problems"][0]["message"]


def test_the_installed_script_starts_its_own_ranks(tmp_path):
    module, function = entry_points(group="console_scripts")["lightning-ring"].value.split(":")
    script = f"from {module} import {function}; {function}()"
    output = succeed(sys.executable, "-c", script, "doctor", "--ranks", "3", cwd=tmp_path)
    steps = [line.split()[:2] for line in output.splitlines() if line[:1].islower()]
    names = ["environment", "store", "versions", "ring", "links", "transfer", "collectives"]
    assert steps == [[name, "ok"] for name in [*names, "all-to-all"]], output
    assert output.endswith("\nVerdict: the ring works.\n")


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
@pytest.mark.parametrize(
    ("flags", "verdict"),
    [("", "the ring works"), ("--interfaces none0", "failed at the ring step")],
)
def test_under_a_launcher_the_verdict_comes_once(launcher, flags, verdict, tmp_path):
    port = str(free_port())
    start = {
        "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"],
        "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3", sys.executable],
    }[launcher]
    status, output = attempt(
        *start,
        *f"-m lightning_ringstrategy.cli doctor --transport tcp {flags}".split(),
        cwd=tmp_path,
        env={"MASTER_PORT": port, "PET_MASTER_PORT": port},
    )
    assert output.count("Verdict: ") == output.count(f"Verdict: {verdict}.") == 1, output
    assert f"started by {launcher}" in output
    assert bool(status) == bool(flags)
