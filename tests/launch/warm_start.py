"""Runs scripts under Lightning's own launcher, with torch imported once and not once a rank.

As a program, it reads a job from each line of its input, and answers with the id of the job's
session and then its exit status. Every rank is a fork of this interpreter, and ends as a script
does: through `sys.excepthook` and `atexit`. A job's "children" is how many ranks its launchers may
start in all.
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys

import hydra  # noqa: F401
import torch._dynamo  # noqa: F401

import lightning_ringstrategy  # noqa: F401

_waiting = []  # each rank that has yet to start: its process id, and a socket to it


class Prepared(subprocess.Popen):
    """Hands its arguments, folder, environment and descriptors to a waiting rank."""

    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        if not pass_fds:  # not a rank
            arguments = args, executable, preexec_fn, close_fds, pass_fds, cwd, env
            return super()._execute_child(*arguments, *rest)
        self.pid, channel = _waiting.pop()
        self._child_created = True
        with channel:
            socket.send_fds(channel, [json.dumps([args, cwd, env, pass_fds]).encode()], pass_fds)


def wait_for_launcher():
    """Forks a rank. It returns True there, once the launcher has started it."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if pid := os.fork():
        theirs.close()
        _waiting.append((pid, ours))
        return False
    for channel in ours, *(channel for _, channel in _waiting):
        channel.close()
    with theirs:
        message, descriptors, *_ = socket.recv_fds(theirs, 1 << 17, 1)
    if not message:  # the job needed fewer
        os._exit(0)
    (_, *sys.argv), cwd, env, (number,) = json.loads(message)
    os.chdir(cwd or ".")
    os.environ.update(env)
    os.dup2(descriptors[0], number)
    return True


def serve():
    """Returns in the first process of each job."""
    gc.freeze()
    for line in sys.stdin:
        if not (pid := os.fork()):
            os.setsid()
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    job = serve()
    os.chdir(job["folder"])
    os.environ.update(job["env"])
    sys.argv[1:] = job.get("arguments", [])
    with open("terminal", "a") as terminal:
        os.dup2(terminal.fileno(), 1)
        os.dup2(terminal.fileno(), 2)
    if not any(wait_for_launcher() for _ in range(job["children"])):
        subprocess.Popen = Prepared
    runpy.run_path(job["script"], run_name="__main__")
