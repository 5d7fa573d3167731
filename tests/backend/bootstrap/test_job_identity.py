"""Which commands count as one job's."""

import json
import os
import shlex
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from lightning_ringstrategy.backend.bootstrap import handover, job_identity
from lightning_ringstrategy.backend.bootstrap.handover import Handover
from lightning_ringstrategy.backend.bootstrap.job_identity import identify, is_same_job
from lightning_ringstrategy.backend.bootstrap.secret import Secret, Source

SECRET = Secret(b"key", Source.FILE, "")
SRUN = "SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_JOB_ID={} SLURM_STEP_ID={} train.py"
TORCHRUN = "RANK=0 WORLD_SIZE=2 TORCHELASTIC_RUN_ID={} train.py"


def identity(line, rank, told=None):
    words, variables = shlex.split(line), {}
    while "=" in words[0]:
        variables.update([words.pop(0).split("=")])
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.object(sys, "argv", words),
        mock.patch.object(handover, "current", told),
    ):
        return json.loads(json.dumps(identify(SECRET, rank)))


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("train.py lr=0.1 epochs=3", "/home/b/train.py epochs=3 +lr=0.1", True),
        ("train.py --lr 0.1", "train.py --lr=0.1", True),
        ("train.py --rank 0 out-0.json 0", "train.py --rank 1 out-1.json 1", True),
        ("train.py trainer.devices=4", "train.py trainer.devices=2 data.num_workers=0", True),
        ("train.py", "train.py strategy.advertise=b strategy/transport=tcp", True),
        ("train.py", "train.py +trainer.strategy.timeout=5 --local-rank=1", True),
        ("train.py lr=0.1", "train.py lr=0.2", False),
        ("train.py --lr 0.1 --decay 0.2", "train.py --lr 0.2 --decay 0.1", False),
        ("train.py", "train.py --augment", False),
        ("train.py", "other.py", False),
        ("train.py --log rank0.txt", "train.py --log rank1.txt", True),
        ("train.py lora.rank=8", "train.py lora.rank=16", False),
        ("train.py seed=0", "train.py seed=1", False),
        ("train.py --out run0", "train.py --out run1", False),
        ("train.py model=one/bert", "train.py model=two/bert", False),
        ("train.py data=/en/book.txt", "train.py data=/de/book.txt", False),
        ("LIGHTNING_RING_JOB=a server.py", "LIGHTNING_RING_JOB=a client.py x", True),
        ("LIGHTNING_RING_JOB=a train.py", "LIGHTNING_RING_JOB=b train.py", False),
        (SRUN.format(7, 0), SRUN.format(7, 0) + " x", True),
        (SRUN.format(7, 0), SRUN.format(7, 1), False),
        (SRUN.format(7, 0), SRUN.format(8, 0), False),
        (TORCHRUN.format("a"), TORCHRUN.format("b"), False),
        (TORCHRUN.format("none"), TORCHRUN.format("none") + " lr=2", False),
    ],
)
def test_two_ranks_commands(first, second, same):
    one, other = identity(first, 0), identity(second, 1)
    assert is_same_job(one, other) == is_same_job(other, one) == same


def test_another_host_may_keep_a_file_in_another_folder():
    first = identity("train.py data=/mnt/a/book.txt", 0)
    with mock.patch.object(job_identity, "machine", return_value="another"):
        assert is_same_job(first, identity("train.py data=~/book.txt", 1))
        assert not is_same_job(first, identity("train.py data=/mnt/a/poems.txt", 1))


def test_two_scripts_of_one_name_are_two_jobs(tmp_path):
    found = []
    for text in b"fit(1)\n", b"fit(1)\r\n", b"fit(2)\n":
        (tmp_path / "train.py").write_bytes(text)
        main = SimpleNamespace(__file__=str(tmp_path / "train.py"))
        with mock.patch.dict(sys.modules, __main__=main):
            found.append(identity("train.py", 0))
    assert [is_same_job(found[0], other) for other in found] == [True, True, False]


def test_a_child_goes_by_its_parents_command():
    told = Handover(secret=None, command=["train.py", "lr=1"], ranks=[2, 3])
    child = identity("/abs/train.py lr=1 extra", 3, told)
    assert is_same_job(identity("train.py lr=1", 0), child)


def test_no_word_is_stored():
    assert "hunter" not in str(identity("train.py --password hunter2 'caf\udce9'", 0))
