"""`hydra/callbacks=run` in an app's config. test_run_training.py has its sweeps over ssh."""

import pytest
from harness import programs

APP = """
import hydra
from lightning_ringstrategy.backend.bootstrap import handover

@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    print("job", config.word, "under run" if handover.from_run else "here")

try:
    main()
except SystemExit as stop:
    print("status", stop.code)
"""
CONFIG = """
defaults:
  - override hydra/callbacks: run
  - _self_
word: none
hydra:
  searchpath: [pkg://lightning_ringstrategy.conf]
  callbacks:
    run:
      hostfile: hosts.txt
"""


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("hostfile=hosts.txt", ["job a b under run", "job -c under run", "status 0"]),
        ("hostfile=null", ["job a b here", "job -c here"]),
        ("hosts=[a]", ["status lightning-ring: give either hosts or a host file"]),
    ],
)
def test_a_sweep_goes_to_the_hosts_if_there_are_any(override, expected, tmp_path):
    files = {"app.py": APP, "config.yaml": CONFIG, "hosts.txt": "localhost\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    words = "-m", "word='a b',-c", f"hydra.callbacks.run.{override}"
    output = programs.forked("app.py", *words, cwd=tmp_path, size=1)
    assert [line for line in output.splitlines() if line.startswith(("job", "status"))] == expected
