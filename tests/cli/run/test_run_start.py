"""What `run` checks and finds before a job, and what each rank is given."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest
from running import QUICK

LONG = pytest.mark.long
ODD = [
    *("", " ", "a b", "it's", '"', "\\", "$HOME", "`id`", "$(id)", "; exit 7", "*", "~", "!!"),
    *("two\nlines", "-h", "--", "--hosts", "größe=大", os.fsdecode(b"\xff"), "x" * 100_000),
]


def test_each_rank_gets_its_place_the_folder_the_python_the_secret_and_its_text(start, network):
    run = start("a,b:2,localhost", "puppet.py", *ODD, env={"LIGHTNING_RING_TOPOLOGY": "ring"})
    ranks = [run.note(rank, "started") for rank in range(4)]
    homes = network.home, network["b"].home, network["b"].home, network.home
    (secret,) = {rank["secret"] for rank in ranks}
    assert len(bytes.fromhex(secret)) == 32
    for number, (rank, home) in enumerate(zip(ranks, homes, strict=True)):
        assert rank["argv"] == ["puppet.py", *ODD]
        assert (rank["cwd"], rank["python"]) == (str(home / "project"), sys.executable)
        expected = {
            "MASTER_ADDR": network["a"].host.address,
            "MASTER_PORT": ranks[0]["env"]["MASTER_PORT"],
            "WORLD_SIZE": "4",
            "LOCAL_RANK": "0010"[number],
            "LOCAL_WORLD_SIZE": "1221"[number],
            "GROUP_RANK": "0112"[number],
            "LIGHTNING_RING_TOPOLOGY": "ring",
        }
        assert rank["env"].items() >= expected.items()
        assert secret not in str(rank["env"])
    assert secret not in str([process.cmdline() for process in run.left()])
    run.tell(range(4), "note('host', os.uname().nodename)")
    names = [network[name].host.name for name in "abb"]
    assert [run.note(rank, "host") for rank in range(4)] == [*names, "desk"]
    run.finish(range(4))
    assert run.status() == 0
    assert len(run.output.splitlines()) == 1, run.output

    again = start("c", "-m", "puppet")
    assert again.note(0, "started")["secret"] != secret
    assert not again.note(0, "started")["env"].keys() & {"RANK", "LOCAL_RANK"}
    again.finish([0])
    assert again.status() == 0


def test_it_says_all_that_differs_and_starts_nothing(start, network):
    network.write("project/other/train.py", "import os; print('started', os.environ['RANK'])\n")
    network.write("project/other/config.yaml", "lr: 1\n")
    a, b, c = (network[name].home / "project/other" for name in "abc")
    (a / "train.py").write_bytes((a / "train.py").read_bytes().replace(b"\n", b"\r\n"))
    (b / "train.py").write_text((b / "train.py").read_text() + "# edited\n")
    (b / "config.yaml").write_text("lr: 2\n")
    (c / "torch-1.2.dist-info").mkdir()
    (c / "torch-1.2.dist-info/METADATA").write_text("Name: torch\nVersion: 1.2+cpu\n")
    env = {"PYTHONPATH": f"other:{os.environ['PYTHONPATH']}"}
    run = start("a,b,c", "other/train.py", env=env)
    assert run.status() == 1
    first, script, version, config, _ = run.output.splitlines()
    assert (first, script) == ("lightning-ring: the hosts differ", "  b has another other/train.py")
    assert version.startswith("  c has torch 1.2, and this machine has 2.")
    assert config == "  b differs from this machine in other/config.yaml"

    run = start("a,b", "--ignore-differences", "other/train.py", env=env)
    assert run.status() == 0
    assert "warning: b has another other/train.py." in run.output
    assert "[b rank 1] started 1" in run.output


def test_it_names_every_host_that_is_not_ready(start, network):
    network.write("project/missing.py", "print('started')\n")
    (network["b"].home / "project/missing.py").unlink()
    run = start("a,b,nobody@c,unknown", "missing.py")
    assert run.status() == 1
    assert f"\n  b: it has no {network.home}/project/missing.py\n" in run.output
    assert "\n  nobody@c: nobody@10.0.0.3: Permission denied" in run.output
    assert "\n  unknown: ssh: Could not resolve hostname unknown" in run.output
    assert "  a: " not in run.output
    assert "started" not in run.output


@LONG
def test_a_silent_host_and_a_missing_folder_are_named(start, network):
    network["a"].host.drop()
    (network["b"].home / "project").rename(network["b"].home / "moved")
    run = start("a,b", env={"LIGHTNING_RING_PEER_TIMEOUT": "1"})
    assert run.status() == 1
    assert "\n  a: no answer for 4 s\n" in run.output
    assert f"\n  b: cannot enter {network.home}/project: No such file" in run.output


@LONG
def test_python_is_found_in_each_home_folder(start, network):
    for home in network.home, network["a"].home, network["b"].home:
        (home / "my env").symlink_to(sys.prefix)
    python = Path("my env/bin", Path(sys.executable).name)
    command = network.home / python, *QUICK[1:]
    run = start("a,b", command=command)
    found = [run.note(rank, "started")["python"] for rank in range(2)]
    assert found == [str(network.home / python), str(network["b"].home / python)]
    run.finish(range(2))
    assert run.status() == 0
    run = start("a,c", command=command)
    assert run.status() == 1
    assert f"\n  c: it has no {network.home / python}." in run.output


@LONG
@pytest.mark.parametrize("noise", ["echo 42", "echo {}", "printf ."])
def test_what_a_login_script_goes_on_printing_does_no_harm(noise, start, network):
    (network["a"].home / ".bashrc").write_text(f"while sleep 0.05 && {noise}; do :; done &\n")
    run = start("a,b")
    run.tell([0], "time.sleep(0.3); print('heard')")
    run.finish(range(2))
    assert run.status() == 0
    assert run.output.splitlines()[1:] == ["heard"]


@LONG
def test_a_command_of_the_users_may_stand_in_for_ssh(start, network):
    (wrapper := network.home / "my ssh").write_text('#!/bin/sh\nshift\nsh -c "$*"\n')
    wrapper.chmod(0o755)
    run = start("one,two:2", "--ssh", "'~/my ssh'", "puppet.py", *ODD)
    assert [run.note(rank, "started")["argv"][1:] for rank in range(3)] == [ODD] * 3
    run.press(signal.SIGKILL)
    assert [run.note(rank, "saved") for rank in range(3)] == ["SIGTERM"] * 3
    assert run.status() == -signal.SIGKILL


@LONG
def test_a_missing_ssh_is_named(start):
    run = start("a", "--ssh", "no-such-ssh", "puppet.py")
    assert run.status() == 1
    assert run.output == "lightning-ring: cannot run no-such-ssh: No such file or directory\n"


@LONG
@pytest.mark.parametrize("first", ["a", "localhost"])
def test_the_address_is_one_that_every_host_reaches(first, start, network):
    """Both have one address, as on Docker's bridge, and the way that ssh took is closed."""
    zero, other = network.desk if first == "localhost" else network["a"].host, network["b"].host
    for host in zero, other:
        network.cluster.switch([host], subnet="172.17.0.0/24", name="docker0")
    network.cluster.cable(zero, other, subnet="10.7.0.0/24")
    zero.drop("iifname eth0 tcp dport 20000-32000")
    run = start(f"{first},b")
    assert {run.note(rank, "started")["env"]["MASTER_ADDR"] for rank in (0, 1)} == {"10.7.0.1"}
    run.finish(range(2))
    assert run.status() == 0


@LONG
def test_behind_a_firewall_the_port_comes_from_the_range(start, network):
    host = network["a"].host
    host.drop("tcp dport != { 22, 29600-29601 }")
    run = start("a,b")
    assert run.status() == 1
    assert "\n  10.0.0.1 from b: no answer\n" in run.output
    assert "LIGHTNING_RING_PORT_RANGE" in run.output
    with host.call(socket.create_server, ("", 29600)):
        run = start("a,b", env={"MASTER_PORT": "29600"})
        assert run.status() == 1
        assert "a: cannot use port 29600: Address already in use" in run.output
        run = start("a,b", env={"LIGHTNING_RING_PORT_RANGE": "29600-29601"})
        assert run.note(1, "started")["env"]["MASTER_PORT"] == "29601"
    run.finish(range(2))
    assert run.status() == 0
