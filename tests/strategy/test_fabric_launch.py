"""Every way to start Fabric's ranks, and what a user sees when one of them fails."""

import re
import sys
from pathlib import Path

import pytest
import torch
from harness import programs, ranks
from harness.fitting import assert_same, flat, loader, mlp, one_process
from test_terminal import launch, server  # noqa: F401

from lightning_ringstrategy.backend.bootstrap import secret

JOB = str(Path(__file__).with_name("fabric_job.py"))
LONG = pytest.mark.long


@pytest.fixture
def run(launch, tmp_path):  # noqa: F811
    """The ranks have no secret but the one that their launcher hands them."""

    def run(strategy, *arguments):
        children = 0 if strategy.startswith("ring_") else 2
        result = launch(JOB, {"HOME": str(tmp_path)}, children, [strategy, *arguments])
        assert not (tmp_path / secret.FILE_NAME).exists()
        return result

    return run


def assert_trained(folder, *names):
    for name in "rank0", "rank1", "rank2", *names:
        assert_same(torch.load(folder / f"{name}.pt"), one_process(13, 6))


@pytest.mark.parametrize(
    ("strategy", "form"),
    [
        ("ring", "script"),
        ("ring", "function"),
        ("ring_fork", "function"),
        pytest.param("ring_notebook", "function", marks=LONG),
        pytest.param("ring_spawn", "function", marks=LONG),
    ],
)
def test_fabric_starts_the_ranks(run, tmp_path, strategy, form):
    status, printed = run(strategy, form)
    assert status == 0, printed
    assert "distributed_backend=ring" in printed
    assert_trained(tmp_path, *["returned"][: form == "function"])


@LONG
def test_torchrun_starts_them(tmp_path):
    arguments = (
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
        f"--master-port={ranks.free_port()}",
    )
    command = sys.executable, "-m", "torch.distributed.run", *arguments, JOB, "ring", "script"
    programs.succeed(*command, cwd=tmp_path)
    assert_trained(tmp_path)


def test_spawning_needs_a_function(run):
    status, printed = run("ring_fork", "script")
    assert status == 1
    assert "needs to be called with a function" in printed


@pytest.mark.parametrize(
    ("strategy", "form", "mishap"),
    [
        ("ring", "script", "2 raises"),
        ("ring", "script", "1 dies"),
        ("ring_fork", "function", "1 raises"),
        pytest.param("ring", "script", "0 raises", marks=LONG),
        pytest.param("ring", "script", "0 dies", marks=LONG),
        pytest.param("ring", "function", "1 raises", marks=LONG),
        pytest.param("local", "script", "1 raises", marks=LONG),
        pytest.param("ring_fork", "function", "2 dies", marks=LONG),
        pytest.param("ring", "script", "1 dies while the others are stuck", marks=LONG),
    ],
)
def test_a_failure_ends_every_rank_and_names_its_own(run, strategy, form, mishap):
    status, printed = run(strategy, form, mishap)
    assert status != 0
    assert ("no such sample" in printed) == ("raises" in mishap)
    naming = r"(?:PeerLostError: lost |other ranks, as |Exception: |-- )(?:rank|[pP]rocess) (\d)"
    assert set(re.findall(naming, printed)) == {mishap[0]}, printed
    assert printed.count("PeerLostError: ") <= 1


def test_a_script_may_end_while_local_sgd_has_averages_under_way(run):
    status, printed = run("local", "script", "it ends early")
    assert (status, "Error" in printed) == (0, False), printed


def two_steps():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for x, y in list(loader(13, 6))[:2]:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return flat(model)


def test_a_function_may_destroy_the_group_unless_local_sgd_needs_it(run, tmp_path):
    status, printed = run("ring", "function", "it destroys the group")
    assert status == 0, printed
    assert_same(torch.load(tmp_path / "returned.pt"), two_steps())
    status, printed = run("local", "function", "it destroys the group")
    assert status != 0
    assert "Call fabric.strategy.align() before" in printed


STANDALONE = """
import sys
{imports}
import lightning_fabric, torch
from lightning_ringstrategy import FabricRingStrategy

for strategy, ranks in ("ring", 1), (FabricRingStrategy(loss_aggregation="sum"), 2):
    fabric = lightning_fabric.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    model = fabric.setup(torch.nn.Linear(1, 1))
    fabric.backward(model(torch.tensor([fabric.global_rank + 1.0])).sum())
    assert model.weight.grad.item() == 1.5 * ranks
"""


@pytest.mark.parametrize(
    "imports",
    [
        pytest.param("sys.modules['lightning'] = None", marks=LONG),
        pytest.param("import lightning_fabric", marks=LONG),
        "import lightning_ringstrategy",
    ],
)
def test_the_standalone_package(launch, tmp_path, imports):  # noqa: F811
    (script := tmp_path / "train.py").write_text(STANDALONE.format(imports=imports))
    if imports.endswith("ringstrategy"):  # as the waiting ranks have done
        status, printed = launch(str(script), {}, 1)
        assert status == 0, printed
    else:
        programs.succeed(sys.executable, script, cwd=tmp_path, deadline=90)
