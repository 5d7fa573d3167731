"""A real SLURM, from Debian's packages, on hosts that are network namespaces.

Its configuration, key and state lie in a temporary folder. Each daemon has a process namespace of
its own, so all that it has started ends with it.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from harness import hosts, programs

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
TOOLS = ["munged", "slurmctld", "slurmd", "srun", "setpriv"]

# A requeued job waits for `cred_expire` seconds.
CONFIGURATION = """
ClusterName=ring
SlurmctldHost={controller.name}({controller.address})
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
PartitionName=all Nodes=ALL Default=YES
"""
# Version 2 would ask systemd for a scope. This one does nothing unless a plugin uses it.
CGROUPS = "CgroupPlugin=cgroup/v1\n"


class Slurm:
    def __init__(self, controller, folder):
        self._controller, self._folder = controller, folder
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}

    def attempt(self, *command, cwd=None):
        """The exit status and output of a command that a user types on the first node."""
        line = self._controller.command(*command)
        return programs.attempt(*line, cwd=cwd or self._folder, env=self.environment, deadline=300)

    def run(self, *command, cwd=None):
        status, output = self.attempt(*command, cwd=cwd)
        assert status == 0, output + self.logs()
        return output

    def job(self, number):
        """Its fields, such as JobState and Restarts."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number)))

    def wait_until(self, condition, output=None):
        """`output` is a job's file, to be shown if it never holds."""
        deadline = time.monotonic() + 180
        while not condition():
            shown = output.read_text() if output and output.exists() else ""
            assert time.monotonic() < deadline, shown + self.logs()
            time.sleep(0.25)

    def logs(self):
        return "".join(f"\n{log.name}:\n{log.read_text()}" for log in self._folder.glob("*.log"))


@contextmanager
def cluster(count):
    """The nodes are node0, node1 and so on, and claim 32 cores each."""
    if missing := [tool for tool in TOOLS if not shutil.which(tool, path=PATH)]:
        fail = pytest.fail if os.environ.get("RING_REQUIRE_HOSTS") == "1" else pytest.skip
        fail(f"needs {', '.join(missing)} (slurmctld, slurmd, slurm-client and munge)")
    with ExitStack() as stack:
        network = stack.enter_context(hosts.cluster())
        network.switch(nodes := network.hosts(count))
        # Not pytest's: a socket's path must be short, and munge's open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        _configure(nodes, folder)
        slurm = Slurm(nodes[0], folder)

        def start(node, *command):
            log = stack.enter_context((folder / f"{command[0]} on {node.name}.log").open("w"))
            stack.enter_context(_daemon(node, command, slurm.environment, log))

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start(nodes[0], "munged", "--foreground", f"--socket={folder}/munge", *files)
        slurm.wait_until((folder / "munge").exists)
        start(nodes[0], "slurmctld", "-D")
        for node in nodes:
            start(node, "slurmd", "-D")
        states = "sinfo", "--noheader", "--Node", "--format=%t"
        slurm.wait_until(lambda: slurm.attempt(*states)[1].split() == ["idle"] * count)
        yield slurm


def _configure(nodes, folder):
    lines = [CONFIGURATION.format(controller=nodes[0], folder=folder)]
    for node in nodes:
        lines.append(f"NodeName={node.name} NodeAddr={node.address} CPUs=32\n")
        (folder / node.name).mkdir()
        for other in set(nodes) - {node}:
            node.know(other.name, other.address)
    (folder / "slurm.conf").write_text("".join(lines))
    (folder / "cgroup.conf").write_text(CGROUPS)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))


@contextmanager
def _daemon(node, command, environment, log):
    """It also ends if this process is killed. The shell reaps the orphans, as init would."""
    apart = ["setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--kill-child", "--mount-proc"]
    line = node.command(*apart, "bash", "-c", '"$@" & wait', "init", *command)
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    with subprocess.Popen(line, env=os.environ | environment, **streams) as process:
        try:
            yield
        finally:
            # The namespace's first process ends only once all the others have.
            with suppress(psutil.NoSuchProcess):
                for first in psutil.Process(process.pid).children():
                    first.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
