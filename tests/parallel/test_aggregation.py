"""Hooks, bad weights, mixed precision and local SGD. test_exact.py has the modes themselves."""

import warnings
from copy import deepcopy
from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch
from harness import ranks, releases
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, noise, ring
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from lightning_ringstrategy import LossAggregation, LossOnly, RingError, all_gather, all_sum
from lightning_ringstrategy.parallel.aggregation import Samples
from lightning_ringstrategy.parallel.exchange import Exchange


def batches(rank, count=4, dtype=torch.float64):
    seeds = [(100 * rank + 2 * index, 1 + (rank + index) % 3) for index in range(count)]
    return [(noise(s, n, 4).to(dtype), noise(s + 1, n, 2).to(dtype)) for s, n in seeds]


def fit(module, data, aggregation, **arguments):
    strategy = ring(loss_aggregation=aggregation)
    trainer = make_trainer(2, strategy, use_distributed_sampler=False, **arguments)
    trainer.fit(module, DataLoader(data, batch_size=None))
    return trainer


class Squared(LossAggregation):
    def weight(self, output, batch):
        return len(batch[0]) ** 2

    def divisor(self, total_weight, contributors):
        return total_weight + contributors


class Listener(pl.Callback):
    def __init__(self):
        self.heard = []

    def on_loss_aggregated(self, trainer, module, loss, weight):
        self.heard.append((loss, weight))
        module.log("global_loss", loss)


def fit_custom(rank):
    module, listener = Regression(), Listener()
    trainer = fit(module, batches(rank), Squared(), callbacks=[listener])
    return flat(module), listener.heard, trainer.callback_metrics["global_loss"].item()


def test_a_subclass_sets_weights_and_divisor_and_a_callback_hears_the_loss():
    module, heard = Regression(), []
    optimizer = module.configure_optimizers()
    for pair in zip(batches(0), batches(1), strict=True):
        total = float(sum(len(x) ** 2 for x, _ in pair))
        loss = sum(len(batch[0]) ** 2 * module.loss(batch) for batch in pair) / (total + 2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        heard.append((loss.item(), total))
    for parameters, found, logged in ranks.run(fit_custom, 2):
        assert_same(parameters, flat(module))
        assert_same(found, heard)
        assert all(type(value) is float for pair in found for value in pair)
        assert logged == pytest.approx(heard[-1][0])


class BadWeight(Regression):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def training_step(self, batch, index):
        return {"loss": self.loss(batch), **(self.extra if self.global_rank else {"weight": 1})}


def fit_with_bad_weights(rank):
    errors = []
    for extra in {}, {"weight": -1}, {"weight": torch.nan}, {"weight": torch.tensor(torch.inf)}:
        with pytest.raises(RingError) as caught:
            fit(BadWeight(extra), batches(rank), "weighted")
        errors.append(caught.value)
    return errors


def test_a_bad_weight_names_its_rank_on_every_rank():
    for errors in ranks.run(fit_with_bad_weights, 2):
        for error, cause in zip(errors, ["missing", "got -1", "got nan", "got inf"], strict=True):
            assert error.ranks == (1,)
            assert "rank 1" in str(error)
            assert cause in str(error)


class Halved(LossAggregation):
    def divisor(self, total_weight, contributors):
        return 2 * total_weight


class ManualWeight(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch), weight=1 + self.global_rank)
        self.optimizers().step()


def fit_with_unused_weights(rank):
    for mode in "mean", "sum", "samples", "loss_only", Halved():
        name = repr(mode) if isinstance(mode, str) else "Halved"
        for module in BadWeight({}), ManualWeight():
            with pytest.raises(RingError, match=f"={name} would ignore.*'weighted'") as caught:
                fit(module, batches(rank), mode)
            assert caught.value.ranks == ((0,) if module.automatic_optimization else (0, 1))
            assert flat(module).equal(flat(Regression()))


def test_a_weight_that_the_mode_would_ignore_raises_before_any_step():
    ranks.run(fit_with_unused_weights, 2)


@dataclass
class Record:
    image: torch.Tensor
    names: list


@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(3, 5),
        [torch.zeros(3, 5), torch.zeros(3), torch.tensor(1.0), 7],
        {"a": {"b": torch.zeros(3).numpy()}, "text": ("x", "y", "z"), "kind": "train"},
        Record(torch.zeros(3, 2), ["x", "y", "z"]),
    ],
)
def test_samples_reads_the_size_of_a_batch(batch):
    assert Samples().weight(None, batch) == 3


@pytest.mark.parametrize(
    "batch", [object(), [], (torch.zeros(3), torch.zeros(4)), ([torch.zeros(3, 2)] * 5, [1] * 5)]
)
def test_samples_points_to_weighted_where_it_cannot(batch):
    with pytest.raises(ValueError, match="loss_aggregation='weighted'"):
        Samples().weight(None, batch)


class Tokens(Regression):
    def weight(self, rank, index):
        return 0 if index in (2, 3) or rank == index else 1001 + 30_000 * index * rank

    def training_step(self, batch, index):
        return {"loss": self.loss(batch), "weight": self.weight(self.global_rank, index)}


def fit_mixed(rank, precision):
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if precision == "16-mixed" else None
    module = Tokens().float()
    plugins = [MixedPrecision(precision, "cpu", scaler)]
    data = batches(rank, 7, torch.float32)
    fit(module, data, "weighted", plugins=plugins, accumulate_grad_batches=2, gradient_clip_val=0.5)
    return flat(module)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 2e-3), ("16-mixed", 3e-4)])
def test_weights_under_mixed_precision_with_clipping_and_a_skipped_step(precision, tolerance):
    module = Tokens()
    optimizer = module.configure_optimizers()
    for window in (0, 1), (4, 5), (6,):
        terms = [(module.weight(r, i), batches(r, 7)[i]) for r in range(2) for i in window]
        optimizer.zero_grad()
        (sum(w * module.loss(batch) for w, batch in terms) / sum(w for w, _ in terms)).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
    first, second = ranks.run(fit_mixed, 2, precision)
    assert first.equal(second)
    assert_same(first.double(), flat(module), tolerance)
    assert (flat(module) - flat(Tokens())).abs().max() > 20 * tolerance


class Local(Regression):
    def __init__(self, path):
        super().__init__()
        self.path = path
        self.after_step, self.at_validation = [], []

    def on_train_batch_end(self, outputs, batch, index):
        self.after_step.append(flat(self))
        if index == 3:
            self.trainer.save_checkpoint(self.path)

    def on_validation_start(self):
        self.at_validation.append(flat(self))

    def validation_step(self, batch, index):
        pass


def fit_locally(rank, path):
    module = Local(path)
    trainer = make_trainer(
        2, ring(loss_aggregation=LossOnly(3)), use_distributed_sampler=False, val_check_interval=5
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, DataLoader(batches(rank, 7), batch_size=None), loader(2, 1))
    warned = sum("not synchronous training" in str(warning.message) for warning in caught)
    return module.after_step, module.at_validation, flat(module), warned


def test_loss_only_is_local_sgd(tmp_path):
    modules = [Regression(), Regression()]
    optimizers = [module.configure_optimizers() for module in modules]
    history, averages = [], {}
    for index in range(7):
        for rank, (module, optimizer) in enumerate(zip(modules, optimizers, strict=True)):
            optimizer.zero_grad()
            module.loss(batches(rank, 7)[index]).backward()
            optimizer.step()
        history.append([flat(module) for module in modules])
        if index >= 2:  # the period, a checkpoint, validation, the period, the end
            averages[index] = sum(history[-1]) / 2
            for module in modules:
                nn.utils.vector_to_parameters(deepcopy(averages[index]), module.parameters())

    results = ranks.run(fit_locally, 2, tmp_path / "local.ckpt")
    for rank, (after_step, at_validation, final, warned) in enumerate(results):
        expected = [averages[i] if i in (2, 5) else history[i][rank] for i in range(7)]
        assert_same(after_step, expected)
        assert_same(at_validation, [averages[4]])
        assert_same(final, averages[6])
        assert warned == (rank == 0)
    assert_same(flat(Regression.load_from_checkpoint(tmp_path / "local.ckpt")), averages[3])


class Manual(Regression):
    def __init__(self, mistake):
        super().__init__()
        self.automatic_optimization, self.mistake = False, mistake

    def training_step(self, batch, index):
        if self.mistake == "by hand":
            self.net[0].bias.grad = torch.ones_like(self.net[0].bias)
        elif self.global_rank == 1:
            return
        else:
            self.manual_backward(self.loss(batch))
        self.optimizers().step()


def fit_manually(rank, mistake):
    fit(Manual(mistake), batches(rank), "sum")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("skips", "rank 1  ends its training_step"), ("by hand", "set by hand")],
)
def test_manual_optimisation_that_cannot_be_exact_raises(mistake, message):
    for result in ranks.outcomes(fit_manually, 2, mistake):
        assert message in str(result.error), result.trace


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, {}
        self.step, self.zero_grad = inner.step, inner.zero_grad


class Averaged(Regression):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8).double())
        self.states = []

    def validation_step(self, batch, index):
        self.states.append(deepcopy(self.state_dict()))

    def configure_optimizers(self):
        return Lookahead(super().configure_optimizers())


def fit_averaged(rank, aggregation):
    module = Averaged()
    trainer = make_trainer(
        2, ring(loss_aggregation=aggregation), callbacks=[stock.WeightAveraging()]
    )
    trainer.fit(module, loader(16, 2), loader(2, 1))
    return [*module.states, module.state_dict()]


@pytest.mark.parametrize("aggregation", ["mean", "loss_only"])
@releases.needs("lightning", "2.6")
def test_weight_averaging_leaves_identical_replicas(aggregation):
    first, second = ranks.run(fit_averaged, 2, aggregation)
    assert len(first) == 2
    assert_same(first, second, tolerance=0)


def count_calls(rank, listen):
    calls = []
    gather = Exchange.gather
    Exchange.gather = lambda *args, **more: calls.append(1) or gather(*args, **more)
    fit(Regression(), batches(rank), "samples", callbacks=[Listener()] if listen else [])
    return len(calls)


def test_hearing_the_loss_costs_no_call():
    assert ranks.run(count_calls, 2, True) == ranks.run(count_calls, 2, False)


def penalty(total, joined):
    return (total.square().sum() + joined.cumsum(0).sin().sum()).exp().log()


def differentiate(rank):
    ranks.join_ring()
    x = noise(rank, rank, 2).requires_grad_()  # rank 0 has no rows
    joined = all_gather(x)
    # Each rank holds a third of the loss.
    (slope,) = torch.autograd.grad(penalty(all_sum(x.sum(0)), joined) / 3, x, create_graph=True)
    slope.square().sum().backward()
    with pytest.raises(RingError, match="only the first dimension"):
        all_gather(torch.zeros(1, 2, 3) if rank else torch.zeros(1, 3, 2))
    return joined.detach(), slope.detach(), x.grad, all_gather(torch.tensor(rank))


def test_collectives_have_first_and_second_derivatives():
    x = torch.cat([noise(rank, rank, 2) for rank in range(3)]).requires_grad_()
    (slope,) = torch.autograd.grad(penalty(x.sum(0), x), x, create_graph=True)
    slope.square().sum().backward()
    joined, slopes, curvatures, scalars = zip(*ranks.run(differentiate, 3), strict=True)
    assert_same(list(joined), [x.detach()] * 3, tolerance=0)
    assert_same(torch.cat(slopes), slope.detach())
    assert_same(torch.cat(curvatures), x.grad)
    assert scalars[0].tolist() == [0, 1, 2]


def test_without_a_process_group_collectives_are_the_identity():
    x = noise(0, 3, 2)
    assert all_sum(x).equal(x)
    assert all_gather(x).equal(x)
