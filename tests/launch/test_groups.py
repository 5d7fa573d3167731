"""The process groups and threads of runs that follow each other in one process."""

import threading
import time
from contextlib import suppress

import lightning.pytorch as pl
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import ranks
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, one_process, ring

from lightning_ringstrategy import RingTimeoutError


class Links(pl.Callback):
    def on_train_end(self, trainer, module):
        self.default = dist.group.WORLD
        self.kinds = [
            " ".join({link.transport for link in group.links})
            if dist.get_backend(group) == "ring"
            else dist.get_backend(group)
            for group in dist.distributed_c10d._world.pg_map
        ]


def fit(**options):
    module, links = Regression(), Links()
    make_trainer(2, ring(**options), callbacks=links).fit(module, loader(12, 6))
    assert_same(flat(module), one_process(12, 12))
    return links


def fit_with_each(rank, options):
    return [fit(**each).kinds for each in options]


def test_each_strategy_gets_its_own_transport_and_backend():
    gloo, tcp = {"process_group_backend": "gloo"}, {"transport": "tcp"}
    options = [{}, tcp | {"shard_optimizer": True}, gloo, gloo | {"timeout": 50}, tcp, {}]
    expected = [["shm"] * 2, ["tcp", "tcp", "shm"], *[["gloo"] * 2] * 2, ["tcp"] * 2, ["shm"] * 2]
    assert ranks.run(fit_with_each, 2, options) == [expected] * 2


def change_on_rank_1(rank):
    first, same, other = fit(), fit(), fit(timeout=60 + rank)
    return same.default is first.default, other.default is first.default


def test_all_ranks_reconnect_if_the_options_of_any_have_changed():
    assert ranks.run(change_on_rank_1, 2) == [(True, False)] * 2


def be_late_after_two_fits(rank):
    fit(timeout=600)
    fit(timeout=5)
    time.sleep(7 * rank)
    dist.barrier()


def test_the_default_group_has_the_second_strategys_timeout():
    assert isinstance(ranks.outcomes(be_late_after_two_fits, 2)[0].error, RingTimeoutError)


def fit_on_own_group(rank):
    ranks.join_ring(transport="shm")
    own, links = dist.group.WORLD, fit(transport="tcp")
    return links.default is own, links.kinds


def test_the_users_default_group_is_kept():
    assert ranks.run(fit_on_own_group, 2) == [(True, ["shm", "tcp"])] * 2


class Raises(Regression):
    def on_before_optimizer_step(self, optimizer):
        raise OSError("the disk is full")


def count_threads(rank, options):
    counts = []
    for module in [Regression, Raises] * 3:
        with suppress(OSError):
            make_trainer(2, ring(**options)).fit(module(), loader(12, 6))
        assert threading.enumerate() == [threading.main_thread()]
        counts.append(psutil.Process().num_threads())
    return counts


@pytest.mark.parametrize("options", [{}, {"transport": "tcp", "shard_optimizer": True}])
def test_no_thread_outlives_its_run(options):
    for counts in ranks.run(count_threads, 2, options):
        assert max(counts) == counts[0]


class RaisesBetweenSteps(Regression):
    def on_train_epoch_end(self):
        raise OSError("the disk is full")

    def configure_optimizers(self):
        self.optimizer = super().configure_optimizers()
        return self.optimizer


def state_after_failure(rank, transport):
    module = RaisesBetweenSteps()
    with suppress(OSError):
        strategy = ring(transport=transport, shard_optimizer=True)
        make_trainer(2, strategy).fit(module, loader(12, 6))
    state = module.optimizer.state_dict()["state"]
    return torch.cat([state[index]["momentum_buffer"].flatten() for index in sorted(state)])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_sharded_optimizer_gathers_its_state_after_a_failed_run(transport):
    module = Regression()
    module.loss(next(iter(loader(12, 12)))).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in module.parameters()])
    assert_same(ranks.run(state_after_failure, 2, transport), [gradient] * 2)
