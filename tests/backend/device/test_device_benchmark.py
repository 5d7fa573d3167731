"""The benchmark of `make test-gpu`, with no GPU. Nothing here depends on any speed."""

import sys

from harness import ranks, stand_in
from harness.reports import rows
from harness.stand_in import build

from benchmarks.train.main import main


def compare(rank, folder):
    stand_in.install()
    texts = []
    # Gloo takes no tensor from the stand-in.
    for accelerator, arms in ("cpu", ["ring", "ddp"]), (stand_in.NAME, ["ring"]):
        sys.argv[1:] = ["--works", "gpu", "--tiny", "--turns", "1", "--output", str(folder)]
        sys.argv += ["--accelerator", accelerator, "--arms", *arms]
        main()
        texts.append((folder / "train.md").read_text())
    return texts


def test_ranks_that_share_a_device_train_the_same_model_as_ddp(tmp_path):
    build.library()
    ((on_cpu, on_device),) = ranks.run(compare, 1, tmp_path)
    losses = [float(rows(text, "ring")[0][-1]) for text in (on_cpu, on_device)]
    assert losses[0] == float(rows(on_cpu, "DDP")[0][-1])
    assert abs(losses[1] - losses[0]) < 1e-4
    assert "at most 0.8" in on_cpu
