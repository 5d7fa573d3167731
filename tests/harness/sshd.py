"""Hosts in network namespaces, each with a real sshd and a home folder of its own.

Keys and configs lie in a temporary folder. Each sshd has a process namespace, so all that it has
started ends with it. The user sits at one more host, `desk`.
"""

import os
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from harness import hosts

SERVER = """
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
SetEnv HOME={home} OMP_NUM_THREADS=1
"""
CLIENT = """
IdentityFile {folder}/user_key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
StrictHostKeyChecking yes
KexAlgorithms curve25519-sha256
RequestTTY force
"""


def until(condition, seconds=120, explain=str):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, explain()
        time.sleep(0.02)
    return result


class Machine:
    """Its name is known only to the user's ssh config.

    It cannot see the desk's home folder. With `same_path`, its own lies at that path.
    """

    def __init__(self, name, host, folder, same_path):
        self.name, self.host, self.home = name, host, folder / name
        self._folder, self._same_path, self._process = folder, same_path, None
        self.home.mkdir()
        (self.home / ".bashrc").write_text("printf 'Welcome!\\nNo newline'; echo noise >&2\n")
        (self.home / "json.py").write_text("raise SystemExit('this is not the json module')\n")
        self.seen_home = folder / "desk" if same_path else self.home
        (folder / f"{name}.conf").write_text(SERVER.format(folder=folder, home=self.seen_home))

    def start(self):
        desk, folder = shlex.quote(str(self._folder / "desk")), self._folder
        source = f"--bind {shlex.quote(str(self.home))}" if self._same_path else "-t tmpfs none"
        mounts = f"mount -n -t tmpfs none /run && mkdir /run/sshd && mount -n {source} {desk}"
        command = self.host.command(
            *("setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--kill-child", "--mount-proc"),
            *("sh", "-c", f'{mounts} && exec "$@"', "sh"),
            *(_sshd(), "-D", "-E", folder / f"{self.name}.log", "-f", folder / f"{self.name}.conf"),
        )
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        until(self._listens, 30)

    def stop(self):
        """As a loss of power, except that its peers hear of it."""
        if self._process:
            left = psutil.Process(self._process.pid).children(recursive=True)
            self._process.kill()
            self._process.wait()
            until(lambda: not any(map(is_alive, left)))
            self._process = None

    @property
    def is_up(self):
        return self._process is not None

    def processes(self):
        """All but the listening sshd."""
        (server,) = psutil.Process(self._process.pid).children()
        return list(filter(is_alive, server.children(recursive=True)))

    def hang_up(self):
        """Ends its ssh connections, and nothing else."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("sshd"):
                    process.kill()

    def _listens(self):
        assert self._process.poll() is None, (self._folder / f"{self.name}.log").read_text()
        with suppress(OSError), self.host.call(socket.create_connection, ("127.0.0.1", 22)):
            return True


class Network:
    def __init__(self, cluster, folder, names):
        self.cluster, self.folder, self.home = cluster, folder, folder / "desk"
        self.home.mkdir()
        self.desk = cluster.host("desk")
        self.machines = {
            name: Machine(name, cluster.host(), folder, same_path=index % 2 == 0)
            for index, name in enumerate(names)
        }
        cluster.switch([*(machine.host for machine in self.machines.values()), self.desk])
        for key in "host_key", "user_key":
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
            subprocess.run(keygen, check=True)
        (folder / "known_hosts").write_text("* " + (folder / "host_key.pub").read_text())
        config = CLIENT.format(folder=folder) + "".join(
            f"Host {name}\nHostName {machine.host.address}\n"
            for name, machine in self.machines.items()
        )
        (folder / "ssh_config").write_text(config)
        self.ssh = shlex.join(["ssh", "-F", str(folder / "ssh_config")])

    def __getitem__(self, name):
        return self.machines[name]

    def write(self, path, text):
        """Into every home folder."""
        for home in self.home, *(machine.home for machine in self.machines.values()):
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            (home / path).write_text(text)


@contextmanager
def network(folder, names="abc"):
    with hosts.cluster() as cluster:
        if not (_sshd() and shutil.which("ssh")):
            reason = "these tests need openssh-server and openssh-client"
            (pytest.fail if os.environ.get("RING_REQUIRE_HOSTS") == "1" else pytest.skip)(reason)
        made = Network(cluster, folder, names)
        try:
            for machine in made.machines.values():
                machine.start()
            yield made
        finally:
            for machine in made.machines.values():
                machine.stop()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _sshd():
    return shutil.which("sshd", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
