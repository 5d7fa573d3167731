"""A Hydra sweep on ranks that were started by hand, and share no secret."""

import json
import os
import runpy
import shutil
import sys

from harness import ranks
from harness.programs import ROOT


def sweep_without_a_secret(rank, folder):
    """Ranks that looked for a secret would each make their own, and refuse each other."""
    (home := folder / f"home{rank}").mkdir()
    os.environ["HOME"] = str(home)
    del os.environ["LIGHTNING_RING_SECRET"]
    os.chdir(folder)
    options = "strategy.trust_network=true", "strategy.timeout=60"
    sys.argv = ["app.py", "--multirun", "strategy.transport=tcp,shm", *options]
    runpy.run_path("app.py", run_name="__main__")
    return list(home.glob(".lightning-ring-secret*"))


def test_every_job_trains_on_both_ranks_and_no_secret_is_made(tmp_path):
    shutil.copytree(ROOT / "tests/harness/sweep_app", tmp_path, dirs_exist_ok=True)
    assert ranks.run(sweep_without_a_secret, 2, tmp_path) == [[], []]
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    ends = [event for event in events if event["event"] == "end"]
    for job, links in enumerate(["tcp", "shm"]):
        first, second = (end for end in ends if end["job"] == job)
        assert [(end["size"], end["links"]) for end in (first, second)] == [(2, links)] * 2
        assert first["weights"] == second["weights"]
