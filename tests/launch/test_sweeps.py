"""Hydra's `--multirun` in a user's own app and in the recipes, outside the checkout."""

import csv
import json
import os
import pickle
import runpy
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import psutil
import pytest
from harness import ranks, releases
from harness.programs import ROOT, attempt, curve, python_path, succeed
from matplotlib.image import imread

LONG = pytest.mark.long
RESULTS = "+hydra.callbacks.results._target_=__main__.Results"
STATE = "ports", "alive", "variables", "threads", "deterministic", "precision"


@pytest.fixture(scope="module")
def server():
    command = sys.executable, ROOT / "tests/launch/warm_start.py"
    # Without OMP_NUM_THREADS, so that each job chooses its threads by its number of ranks.
    env = {"PATH": os.environ["PATH"], "PYTHONUNBUFFERED": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= python_path()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env | {"OMP_WAIT_POLICY": "passive"}, **pipes) as process:
        yield process


@pytest.fixture
def warm(server):
    def run(folder, script, *arguments, children):
        """The exit status and the output, from Lightning's launcher with torch loaded already."""
        job = {"folder": str(folder), "script": str(script), "arguments": arguments}
        server.stdin.write(json.dumps(job | {"children": children, "env": {}}).encode() + b"\n")
        server.stdin.flush()
        session = int(server.stdout.readline())
        with ThreadPoolExecutor() as pool:
            try:
                status = int(pool.submit(server.stdout.readline).result(300))
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(session, signal.SIGKILL)
        return status, (folder / "terminal").read_text()

    return run


def copy_app(folder):
    return shutil.copytree(ROOT / "tests/harness/sweep_app", folder, dirs_exist_ok=True)


@pytest.fixture
def app(tmp_path):
    return copy_app(tmp_path / "it's my app")


def events(folder, kind=None):
    found = map(json.loads, (folder / "events").read_text().splitlines())
    return [event for event in found if kind in (None, event["event"])]


def ends(folder, job):
    return sorted((e for e in events(folder, "end") if e["job"] == job), key=lambda e: e["rank"])


def results(folder):
    return [event["value"] for event in events(folder, "result")]


def assert_jobs_leave_nothing(folder):
    """Nor do they overlap."""
    everything = events(folder)
    assert [event["job"] for event in everything] == sorted(event["job"] for event in everything)
    first = {name: everything[0][name] for name in STATE}
    assert first["alive"] == []
    for event in events(folder, "result"):
        assert {name: event[name] for name in STATE} == first, event["job"]


def check_grid(app, printed, jobs):
    """`jobs` has each one's transport, bucket size and number of ranks."""
    assert_jobs_leave_nothing(app)
    assert len(events(app, "start")) == sum(size for *_, size in jobs), printed
    for job, (transport, cap, size) in enumerate(jobs):
        reports = ends(app, job)
        assert [report["rank"] for report in reports] == list(range(size))
        (folder,) = app.glob(f"multirun/*/*/{job}")
        for report in reports:
            assert report["config"] == reports[0]["config"]
            assert report["weights"] == reports[0]["weights"]
            assert (report["links"], report["size"]) == (transport, size)
            assert report["config"]["strategy"]["bucket_cap_mb"] == cap
            assert report["folder"] == str(folder)
        logs = [folder / "app.log", *sorted(folder.glob("app_ddp_process_*.log"))]
        assert [log.read_text().count(f"rank {n} is") for n, log in enumerate(logs)] == [1] * size
        assert logs[0].read_text().count("is here") == 1
        assert "mode: MULTIRUN" in (folder / ".hydra/hydra.yaml").read_text()
    assert results(app) == [ends(app, job)[0]["error"] for job in range(len(jobs))]
    assert not (app / "outputs").exists()


def test_each_job_runs_once_as_it_would_alone(warm, app, tmp_path):
    fixed = "strategy/transport=tcp", "strategy.bucket_cap_mb=0", "again=true"
    sweep = "-m", *fixed, "trainer.devices=3,1,2", RESULTS
    status, printed = warm(app, "app.py", *sweep, children=3)
    assert status == 0, printed
    check_grid(app, printed, [("tcp", 0, 3), ("tcp", 0, 1), ("tcp", 0, 2)])
    alone = copy_app(tmp_path / "alone")
    warm(alone, "app.py", *fixed, "trainer.devices=2", children=1)
    assert ends(alone, 0)[0]["weights"] == ends(app, 2)[0]["weights"] != ends(app, 0)[0]["weights"]


@LONG
def test_the_whole_grid_in_fresh_interpreters(app):
    sweep = "strategy/transport=shm,tcp", "strategy.bucket_cap_mb=1,25", "trainer.devices=3,1,2"
    printed = succeed(sys.executable, "app.py", "-m", *sweep, RESULTS, cwd=app)
    check_grid(app, printed, list(product(["shm", "tcp"], [1, 25], [3, 1, 2])))


def test_a_seed_set_at_import_holds_for_every_job(warm, app):
    sweep = "seed=null,7,null", "trainer.devices=1", "+trainer.deterministic=true", "+double=true"
    status, printed = warm(app, "app.py", "-m", *sweep, RESULTS, children=0)
    assert status == 0, printed
    assert_jobs_leave_nothing(app)
    first, second, third = results(app)
    assert first == third != second


def test_odd_text_and_relative_paths_reach_every_rank(warm, app):
    (app / "my data.txt").write_text("found")
    (app / "more").mkdir()
    (app / "config.yaml").rename(app / "more/other.yaml")
    arguments = [
        r"""note='a b, c=d "e" $(f) \'g\' \${h} ü\\'""",
        r"+escaped=x\=y\,z\ w",
        "file='my data.txt'",
        "hydra.mode=MULTIRUN",
        "hydra.job.chdir=true",
        r"""hydra.sweep.dir='it\'s "a", b=c'""",
        "hydra.sweep.subdir=job${hydra.job.num}",
        *("--config-name", "other", "--config-dir", "more"),
    ]
    status, printed = warm(app, "app.py", *arguments, children=1)
    assert status == 0, printed
    folder = str(app / 'it\'s "a", b=c/job0')
    texts = [(e["config"]["note"], e["config"]["escaped"]) for e in ends(app, 0)]
    assert texts == [("a b, c=d \"e\" $(f) 'g' ${h} ü\\", "x=y,z w")] * 2
    places = [(e["text"], e["cwd"], e["folder"]) for e in ends(app, 0)]
    assert places == [("found", folder, folder)] * 2


FAULTS = {
    "before-raises-1": "rank 1 ended with status 1 before the ranks met",
    "during-killed-1": "lost rank 1",
    "after-exits-1": "rank 1 ended with status 3",
}
MORE_FAULTS = {
    "before-raises-0": "the disk is full before",
    "during-raises-0": "the disk is full during",
    "before-killed-2": "rank 2 was killed by signal 9 before the ranks met",
    "before-returns-1": "rank 1 ended with status 0 before the ranks met",
    "during-raises-2": "the disk is full during",
    "during-frozen-1": "lost rank 1",
    "between-raises-0": "the disk is full between",
    "between-raises-1": "lost rank 1",
    "after-raises-0": "the disk is full after",
    "after-killed-2": "rank 2 was killed by signal 9",
}


@pytest.mark.parametrize(
    ("faults", "devices", "transport"),
    [
        (FAULTS, 2, "tcp"),
        pytest.param(FAULTS | MORE_FAULTS, 3, "shm", marks=LONG),
        pytest.param(FAULTS | MORE_FAULTS, 3, "tcp", marks=LONG),
    ],
)
def test_a_failed_job_leaves_nothing_and_the_next_runs(warm, app, faults, devices, transport):
    arguments = [f"fault={','.join(faults)},none", f"trainer.devices={devices}", RESULTS]
    arguments += f"strategy.transport={transport}", "strategy.peer_timeout=10"
    status, printed = warm(app, "app.py", "-m", *arguments, children=devices * len(faults))
    assert status == 1, printed
    assert_jobs_leave_nothing(app)
    *failures, last = results(app)
    assert last == ends(app, len(faults))[-1]["error"]
    for job, (text, failure) in enumerate(zip(faults.values(), failures, strict=True)):
        assert text in failure
        assert f"Job {job} failed" in next(app.glob(f"multirun/*/*/{job}/app.log")).read_text()


@pytest.mark.parametrize(
    "faults", [[], pytest.param(["between-raises-0", "during-killed-1"], marks=LONG)]
)
def test_stock_ddp_and_the_ring_share_a_sweep(warm, app, faults):
    sweep = f"fault={','.join([*faults, 'none'])}", "strategy=ddp,ring", RESULTS
    sweep += ("+own_sampler=true",)
    status, printed = warm(app, "app.py", "-m", *sweep, children=2 * len(faults) + 2)
    assert status == bool(faults), printed
    assert_jobs_leave_nothing(app)
    ddp, ring = (ends(app, 2 * len(faults) + job) for job in range(2))
    assert [event["links"] for event in ddp + ring] == [None, None, "auto", "auto"]
    assert ddp[0]["weights"] == pytest.approx(ring[0]["weights"], abs=1e-6)


@LONG
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_last_one_run(warm, app, method):
    sweep = "-m", "fault=during-killed-1,none", f"+strategy.start_method={method}", RESULTS
    if method == "fork":
        status, printed = warm(app, "app.py", *sweep, children=0)
    else:
        status, printed = attempt(sys.executable, "app.py", *sweep, cwd=app)
    assert status == 1, printed
    assert_jobs_leave_nothing(app)
    assert results(app)[1] == ends(app, 1)[0]["error"]


@LONG
def test_an_exit_on_rank_0_ends_the_sweep_as_in_any_hydra_app(warm, app):
    status, printed = warm(app, "app.py", "-m", "fault=between-exits-0,none", children=1)
    assert status == 3, printed
    assert [event["job"] for event in events(app)] == [0, 0]
    assert not any(psutil.pid_exists(event["pid"]) for event in events(app))


@LONG
@pytest.mark.parametrize("place", ["during", "between"])
@pytest.mark.parametrize("act", ["interrupted", "terminated"])
def test_a_signal_to_rank_0_ends_the_sweep(warm, app, place, act):
    _, printed = warm(app, "app.py", "-m", f"fault={place}-{act}-0,none", children=2)
    assert [(event["job"], event["event"]) for event in events(app)] == [(0, "start")] * 2, printed


@LONG
def test_a_rank_that_never_finishes_its_main_fails_the_job(warm, app):
    sweep = "-m", "fault=after-frozen-1,none", "strategy.timeout=10", RESULTS
    status, printed = warm(app, "app.py", *sweep, children=2)
    assert status == 1, printed
    assert_jobs_leave_nothing(app)
    late, last = results(app)
    assert late.startswith("RingTimeoutError('waited 10 s for rank 1 to end this job")
    assert last == ends(app, 1)[0]["error"]


def test_a_launcher_with_workers_is_refused(warm, app):
    launcher = "hydra.launcher._target_=hydra_plugins.worker.InWorker"
    status, printed = warm(app, "app.py", "-m", launcher, RESULTS, children=0)
    assert status == 1, printed
    assert "InWorker runs this job in a worker" in results(app)[0]


def test_a_second_trainer_of_another_size_is_refused(warm, app):
    status, printed = warm(app, "app.py", "trainer.devices=2", "again=true", "+more=3", children=1)
    assert status == 1
    assert "world size is 3, but the ranks have already met as a world of 2" in printed


@LONG
def test_a_module_that_first_meets_the_ring_inside_a_job(tmp_path):
    package = copy_app(tmp_path / "package")
    (package / "own").mkdir()
    config = (package / "config.yaml").read_text().split("\n", 2)[2]
    strategy = "strategy: {_target_: lightning_ringstrategy.RingStrategy}"
    (package / "own/config.yaml").write_text(strategy + config)
    sweep = "--multirun", "--config-path=own", "trainer.devices=2,3"
    succeed(sys.executable, "-m", "package.app", *sweep, cwd=tmp_path)
    assert [[e["size"] for e in ends(tmp_path, job)] for job in (0, 1)] == [[2] * 2, [3] * 3]


def sweep_as_rank(rank, folder, arguments):
    os.chdir(folder)
    sys.argv = ["app.py", *arguments]
    with suppress(SystemExit):
        runpy.run_path("app.py", run_name="__main__")


def check_in_step(app, faults, transports):
    """Of two processes that each run the sweep."""
    reported = events(app, "result")
    for job, (fault, transport) in enumerate(product(faults.split(","), transports)):
        values = [event["value"] for event in reported if event["job"] == job]
        if fault == "none":
            assert [event["links"] for event in ends(app, job)] == [transport] * 2
            assert values == [ends(app, job)[0]["error"]] * 2
        else:
            assert sorted(value.partition("(")[0] for value in values) == [
                "OSError",
                "PeerLostError",
            ]


def test_ranks_from_an_outside_launcher_stay_in_the_same_job(app):
    faults = "before-raises-1,after-raises-0,none"
    arguments = "-m", f"fault={faults}", "strategy.transport=tcp", "strategy.timeout=100", RESULTS
    ranks.run(sweep_as_rank, 2, app, arguments)
    check_in_step(app, faults, ["tcp"])


@LONG
def test_torchrun(app):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    meeting = "--master-addr=127.0.0.1", f"--master-port={ranks.free_port()}"
    faults = "before-raises-1,before-raises-0,during-raises-1,after-raises-1,none"
    sweep = "--multirun", f"fault={faults}", "strategy.transport=tcp,shm", RESULTS
    attempt(*torchrun, *meeting, "app.py", *sweep, cwd=app)
    check_in_step(app, faults, ["tcp", "shm"])


@LONG
def test_two_hosts_that_each_start_their_own_ranks(app):
    sweep = "-m", "fault=before-raises-1,none", "trainer.devices=2,1", "+trainer.num_nodes=2"
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ranks.free_port())}

    def host(number):
        own = env | {"NODE_RANK": str(number)}
        return attempt(sys.executable, "app.py", *sweep, cwd=app, env=own, deadline=300)

    with ThreadPoolExecutor() as pool:
        for status, printed in pool.map(host, range(2)):
            assert (status, printed.count("failed: ") > 0) == (1, True), printed
    sizes = [[event["size"] for event in ends(app, job)] for job in range(4)]
    assert sizes == [[], [2] * 2, [4] * 4, [2] * 2]


GPT = ROOT / "examples/gpt/train.py"
TINY = "model.width=16", "model.layers=1", "model.context=8", "data.path=book.txt"


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text("".join(f"{n} rings go round. " for n in range(20)))
    return tmp_path


def test_the_example_ends_with_a_table_and_a_plot(warm, book):
    fixed = "strategy.bucket_cap_mb=0", "strategy.topology=ring", "trainer.max_steps=4", "warm_up=1"
    sweep = *TINY, *fixed, "data.path=missing.txt,book.txt"
    status, printed = warm(book, ROOT / "examples/sweep/train.py", *sweep, children=2)
    assert status == 1, printed
    (folder,) = book.glob("outputs/sweep/*")
    rows = list(csv.DictReader((folder / "results.csv").read_text().splitlines()))
    found = {(row["transport"], row["data.path"]): row for row in rows}
    assert found.keys() == set(product(["shm", "tcp"], ["missing.txt", "book.txt"]))
    shm, tcp = found["shm", "book.txt"], found["tcp", "book.txt"]
    assert shm["val_loss"] == tcp["val_loss"]
    shown = [shm["job"], "shm", "book.txt", f"{float(shm['step_ms']):.1f}"]
    table = [line.split() for line in printed.splitlines()]
    assert [*shown, f"{float(shm['val_loss']):.4f}"] in table
    assert ["0", "shm", "missing.txt", "failed", "failed"] in table
    assert imread(folder / "sweep.png").std() > 0


@LONG
@releases.before("hydra", "1.4")  # which has no PickleJobInfoCallback
def test_the_gpt_recipe_sweeps_with_the_bits_of_single_runs(warm, book):
    brief = *TINY, "trainer.max_steps=10", "sample.length=1", "hydra.job.chdir=true"
    log = "+hydra.callbacks.log._target_=hydra.experimental.callbacks.PickleJobInfoCallback"
    sweep = "-m", "strategy/transport=shm,tcp", "trainer.devices=3,1,2", "hydra.sweep.dir=all", log
    status, printed = warm(book, GPT, *sweep, *brief, children=6)
    assert status == 0, printed
    for job, devices in enumerate([3, 1, 2], start=3):
        alone = "strategy/transport=tcp", f"trainer.devices={devices}", f"hydra.run.dir={job}"
        warm(book, GPT, *brief, *alone, children=devices - 1)
        swept = book / f"all/{job}"
        for name in "train_loss", "val_loss":
            assert curve(swept, name) == curve(book / str(job), name)
        returned = pickle.loads((swept / ".hydra/job_return.pickle").read_bytes()).return_value
        assert returned == curve(swept, "val_loss")[-1]
