"""A job under torchrun's agents loses one of its three hosts, goes on, and takes it back."""

import json
import math
import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import groupby

import elastic_rank
import lightning.pytorch as pl
import pytest
from elastic_rank import EPOCHS, JOB, SAMPLES
from harness import hosts, programs, ranks
from harness.agents import ENVIRONMENT, PATIENCE, Agents, flags

LOST_BY, BACK_AT = 15, 30  # in the middle of the first epoch, and of the second


class ForkedAgents(Agents):
    """torchrun's own code and flags, but its agents and ranks fork with torch loaded."""

    def _spawn(self, host, arguments, environment):
        return Forked(run_agent, self.folder(host), arguments, environment, host)


class Forked:
    """As much of a `Popen` as `Agents` uses."""

    def __init__(self, function, *args):
        process = multiprocessing.get_context("forkserver").Process(target=function, args=args)
        process.start()
        self.pid, self.wait, self.poll = process.pid, process.join, lambda: process.exitcode
        self.terminate = process.terminate


def run_agent(folder, arguments, environment, host=None):
    from torch.distributed.run import main

    if host:
        host.enter()
    os.chdir(folder)
    os.environ.update(environment)
    with open("terminal", "a") as terminal:
        for stream in sys.__stdout__, sys.__stderr__:
            os.dup2(terminal.fileno(), stream.fileno())
    # A rank that was executed would not have the agent's handler.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    main(["--start-method=fork", "--run-path", *arguments])


def expect(folder, count):
    (folder / "next").write_text(str(count))
    (folder / "next").replace(folder / "hosts")


def lose_and_regain(agents, folder, victim, fault, strike_when):
    survivors = [host for host in agents.hosts if host != victim]
    expect(folder, 3)
    agents.start(*agents.hosts)
    agents.wait_until(strike_when, "three hosts had trained")
    expect(folder, 2)
    if fault == "long cut":
        victim.sysctl("ipv4/tcp_retries2", 5)  # TCP gives up in seconds, not a quarter of an hour
    (agents.kill if fault == "kill" else agents.cut)(victim)
    (folder / "struck").touch()
    if fault == "long cut":
        assert agents.wait_for_end(victim) == 1
        assert "RendezvousConnectionError" in agents.printed(victim)
    agents.wait_until(
        lambda: all(agents.noted(host, "step", step=BACK_AT) for host in survivors),
        "two hosts had trained",
    )
    expect(folder, 3)
    if fault != "kill":
        agents.mend(victim)
    if fault != "cut":
        agents.start(victim)
    agents.finish()


def legs_of(steps):
    """Each stretch of steps on one number of ranks, with that number."""
    return [(size, list(own)) for size, own in groupby(steps, lambda at: steps[at][0]["size"])]


def history(agents, victim):
    """For each step, what each rank noted of it. Fails if a completed step was done again."""
    steps = defaultdict(list)
    for host in agents.hosts:
        own = agents.noted(host, "step")
        if host != victim:
            assert len(own) == len({facts["step"] for facts in own}), f"{host.name} lost a step"
        for facts in own:
            steps[facts["step"]].append(facts)
    # The victim may have ended a step whose last pieces never reached the others.
    sizes = {step: min(facts["size"] for facts in notes) for step, notes in steps.items()}
    assert sorted(steps) == list(range(1, len(steps) + 1))
    return {step: [x for x in steps[step] if x["size"] == sizes[step]] for step in sorted(steps)}


class StopAt(pl.Callback):
    def __init__(self, step, path):
        self.step, self.path = step, path

    def on_train_batch_end(self, trainer, *_):
        # A host that is lost in an epoch's first step has seen the epoch before to its end.
        # A signal stops the ranks ahead of the validation.
        if not trainer.is_last_batch or self.step == BACK_AT:
            self.on_train_batch_start(trainer)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path, weights_only=False)
            raise Planned


class Planned(Exception):
    pass


def train_as_planned(rank, size, folder, start, stop):
    stopper = StopAt(stop, folder / f"{stop}.ckpt")
    _, module, fit = JOB.prepare(rank, size, stopper, seed=2 if start else 1)
    with suppress(Planned):
        fit(str(folder / f"{start}.ckpt") if start else None)
    return module.seen, {name: value.tolist() for name, value in module.state_dict().items()}


def check(agents, folder, victim):
    """Against a run that stops at the same steps. Returns the step at which the host was lost."""
    steps = history(agents, victim)
    legs = legs_of(steps)
    assert [size for size, _ in legs] == [3, 2, 3]
    assert legs[1][1][-1] == BACK_AT

    trained = defaultdict(Counter)
    for size, leg in legs:
        stop = leg[-1] if leg[-1] < len(steps) else None
        planned = ranks.run(train_as_planned, size, size, folder, leg[0] - 1, stop)
        batches = [dict(zip(leg, seen, strict=True)) for seen, _ in planned]
        for step in leg:
            # Only at the fault may a rank have no note of a step that stands.
            assert len(steps[step]) == size or step == legs[0][1][-1]
            for facts in steps[step]:
                assert (facts["epoch"], facts["of"]) == batches[facts["rank"]][step]
            for epoch, samples in (own[step] for own in batches):
                trained[epoch].update(samples)

    assert list(trained) == list(range(EPOCHS))
    for counts in trained.values():
        assert sorted(counts.elements()) == list(range(SAMPLES))
    ends = [facts["state"] for host in agents.hosts for facts in agents.noted(host, "end")]
    assert ends == [state for _, state in planned]
    return legs[0][1][-1]


def tell(kind, folder, *, victim, fault, waits=True, lost_by=LOST_BY):
    """Unless the victim `waits` after step `lost_by`, the fault falls where it may before that."""
    environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
    if fault != "kill":
        environment["LIGHTNING_RING_PEER_TIMEOUT"] = "10"
    program = [elastic_rank.__file__, lost_by, BACK_AT, f"node{victim}"]
    with hosts.cluster() as cluster, kind(cluster, folder, program, environment) as agents:
        lost = agents.hosts[victim]

        def strike_when():
            return agents.noted(lost, "waits") if waits else agents.noted(lost, "step", step=2)

        lose_and_regain(agents, folder, lost, fault, strike_when)
        assert agents.noted(lost, "start")[0]["rank"] == victim
        step = check(agents, folder, lost)
        assert step == lost_by or not waits
        for host in agents.hosts:
            assert "TORCH_DISABLE_SHARE_RDZV_TCP_STORE" not in agents.printed(host)


def test_training_goes_on_without_rank_0s_host_and_takes_it_back(tmp_path):
    tell(ForkedAgents, tmp_path, victim=0, fault="kill")


@pytest.mark.long
@pytest.mark.parametrize("fault", ["kill", "cut"])
@pytest.mark.parametrize("victim", [0, 1])
def test_the_same_with_the_torchrun_command(tmp_path, victim, fault):
    tell(Agents, tmp_path, victim=victim, fault=fault)


@pytest.mark.long
def test_an_agent_that_has_given_up_on_its_link_is_started_again(tmp_path):
    tell(Agents, tmp_path, victim=0, fault="long cut")


@pytest.mark.long
@pytest.mark.parametrize("trial", range(3))
@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_the_same_wherever_in_a_step_the_fault_falls(tmp_path, fault, trial):
    tell(ForkedAgents, tmp_path, victim=trial % 2, fault=fault, waits=False)


@pytest.mark.long
def test_the_same_in_the_first_step_of_an_epoch(tmp_path):
    tell(ForkedAgents, tmp_path, victim=0, fault="kill", lost_by=math.ceil(SAMPLES / 6))


@pytest.mark.long
def test_a_users_own_hydra_app_loses_a_host_and_takes_it_back(tmp_path):
    app = shutil.copytree(programs.ROOT / "tests/harness/elastic_app", tmp_path / "app") / "app.py"
    (tmp_path / "slow").touch()
    with hosts.cluster() as cluster, Agents(cluster, tmp_path, [app], {"PYTHONPATH": ""}) as agents:
        victim, survivor, _ = agents.hosts

        def wait_for_steps_on(size):
            done = len(agents.noted(survivor, "step", size=size))
            agents.wait_until(
                lambda: len(agents.noted(survivor, "step", size=size)) > done + 3,
                f"{size} hosts had trained",
            )

        agents.start(*agents.hosts)
        wait_for_steps_on(3)
        agents.kill(victim)
        wait_for_steps_on(2)
        agents.start(victim)
        wait_for_steps_on(3)
        (tmp_path / "slow").unlink()
        agents.finish()
        steps = history(agents, victim)
        ends = [facts["state"] for host in agents.hosts for facts in agents.noted(host, "end")]

    legs = legs_of(steps)
    assert [size for size, _ in legs][-3:] == [3, 2, 3]
    for index, (size, leg) in enumerate(legs):
        plan = f"trainer.max_steps={leg[-1]}", f"ckpt_path={'end.ckpt' if index else 'null'}"
        programs.forked(app, *plan, "~trainer.callbacks", cwd=app.parent, size=size)
    planned = list(map(json.loads, (app.parent / "journal.jsonl").read_text().splitlines()))
    assert ends == [facts["state"] for facts in planned[-3:]]
    batches = [(facts["step"], *facts["of"]) for facts in planned if facts["event"] == "step"]
    assert {(step, *facts["of"]) for step in steps for facts in steps[step]} <= set(batches)
    samples = [sample for _, *batch in batches for sample in batch]
    assert sorted(samples) == list(range(3601))


WARNED = """
import os
from pathlib import Path
from harness.resuming import Job

result = Job(validation=None).fit(int(os.environ["RANK"]), 1, max_steps=1)
Path(f"warned{os.environ['RANK']}").write_text("\\n".join(result.warned))
"""


@pytest.mark.parametrize(
    ("nodes", "restarts", "environment", "warns"),
    [
        pytest.param("2:3", 3, {}, True, id="elastic, by torchrun's defaults"),
        pytest.param("2:3", 3, ENVIRONMENT, False, id="elastic, as documented"),
        pytest.param("2", 0, {}, False, id="no restarts"),
        pytest.param("1", 3, {}, False, id="one host"),
    ],
)
def test_a_launch_that_would_hang_gets_a_warning(tmp_path, nodes, restarts, environment, warns):
    (tmp_path / "script.py").write_text(WARNED)
    count, agents = int(nodes[0]), []
    common = [
        f"--nnodes={nodes}",
        f"--max-restarts={restarts}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{ranks.free_port()}",
        "--local-addr=127.0.0.1",
    ]
    try:
        for index in range(count):
            own = f"--rdzv-conf=last_call_timeout=1,is_host={int(index == 0)}"
            agents.append(Forked(run_agent, tmp_path, [*common, own, "script.py"], environment))
        for agent in agents:
            agent.wait(PATIENCE)
            assert agent.poll() == 0, (tmp_path / "terminal").read_text()
    finally:
        for agent in agents:
            agent.terminate()
    cure = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
    counts = [(tmp_path / f"warned{rank}").read_text().count(cure) for rank in range(count)]
    assert counts == [int(warns), 0][:count]


class SlowAgents(ForkedAgents):
    """One rank's failure does not restart the others before they have said their own error."""

    def _spawn(self, host, arguments, environment):
        return super()._spawn(host, ["--monitor-interval=10", *arguments], environment)


@pytest.mark.long
def test_restarts_that_cannot_meet_say_why(tmp_path):
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "0",
        "LIGHTNING_RING_PEER_TIMEOUT": "3",
    }
    program = [elastic_rank.__file__, LOST_BY, BACK_AT, "node0"]
    with (
        hosts.cluster() as cluster,
        SlowAgents(cluster, tmp_path, program, environment) as agents,
    ):
        lost, promoted, other = agents.hosts
        expect(tmp_path, 3)
        agents.start(*agents.hosts)
        agents.wait_until(lambda: agents.noted(lost, "waits"), "three hosts had trained")
        expect(tmp_path, 2)
        agents.kill(lost)
        end = time.monotonic() + 90
        for host, cause in (other, "for rank 0's store"), (promoted, "has moved rank 0"):
            while not (errors := agents.noted(host, "error")):
                assert time.monotonic() < end
                time.sleep(0.1)
            assert cause in errors[0]["text"]
            assert "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in errors[0]["text"]


def test_the_docs_give_the_command_that_is_tested():
    page = (programs.ROOT / "docs/recovery.md").read_text()
    command = page.split("```sh")[-1].split("```")[0].replace("$ADDRESS", "10.0.0.1")
    words = command.replace("$IS_HOST", "0").split()
    assert [word for word in words if word.startswith("--")] == flags("10.0.0.1", "10.0.0.3")
    assert {f"{name}={value}" for name, value in ENVIRONMENT.items()} <= set(words)
