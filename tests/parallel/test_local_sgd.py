"""LocalSGD against a simulation in plain torch, and steps that do not wait for other ranks."""

import time
from copy import deepcopy

import pytest
import torch
from harness import ranks
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, ring, rows
from harness.resuming import Job, Learner, Samples, SaveAt
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.utils import vector_to_parameters
from torch.utils.data import DataLoader, default_collate
from torchmetrics import MeanMetric

from lightning_ringstrategy import LocalSGD, MismatchError
from lightning_ringstrategy.parallel.averager import cut

RANKS, STEPS, VALIDATION = 3, 22, 13

SETTINGS = {
    "overlapped": LocalSGD(4, overlap=2, warm_up=3, outer_momentum=0),
    "as late as it may be": LocalSGD(3, overlap=3, warm_up=0, outer_momentum=0),
    "outer optimizer": LocalSGD(4, overlap=1, warm_up=2, outer_lr=0.7, outer_momentum=0.5),
    "diloco": LocalSGD.diloco(5),
}


@pytest.mark.parametrize("count", [1, 2, 7, 100])
def test_fragments_hold_each_element_once_in_equal_parts(count):
    shapes = [(40, 3), (), (0, 5), (17,), (5, 0), (9, 2, 2)]
    named = {str(shape): torch.zeros(shape) for shape in shapes}
    fragments = cut(named, count)
    sizes = [sum(piece.of(named).add_(1).numel() for piece in pieces) for pieces in fragments]
    assert all(tensor.eq(1).all() for tensor in named.values())
    assert all(abs(size - sum(sizes) / count) <= 4 for size in sizes)


def simulate(options):
    """Each rank's parameters after every step, and the model at the end."""
    modules = [Regression() for _ in range(RANKS)]
    optimizers = [module.configure_optimizers() for module in modules]
    data, every = rows(2 * RANKS * STEPS), options.average_every
    places = {name: torch.zeros(x.shape) for name, x in modules[0].named_parameters()}
    for number, pieces in enumerate(cut(places, every if options.overlap else 1), 1):
        for piece in pieces:
            piece.of(places).fill_(number % every if options.overlap else 0)
    turns = torch.cat([x.flatten() for x in places.values()])
    own = torch.stack(list(map(flat, modules)))
    anchor, momentum, flying, history = own[0].clone(), torch.zeros_like(own[0]), [], []

    def apply(part, sent):
        change = sent.mean(0) - anchor[part]
        momentum[part] = options.outer_momentum * momentum[part] + change
        anchor[part] += options.outer_lr * (change + options.outer_momentum * momentum[part])
        own[:, part] += anchor[part] - sent

    def settle():
        while flying:
            apply(*flying.pop(0)[1:])
        apply(slice(None), own.clone())

    for step in range(1, STEPS + 1):
        batch = data[2 * RANKS * (step - 1) :][: 2 * RANKS]
        for rank, (module, optimizer) in enumerate(zip(modules, optimizers, strict=True)):
            vector_to_parameters(own[rank].clone(), module.parameters())
            optimizer.zero_grad()
            share = batch if step <= options.warm_up else batch[rank::RANKS]
            module.loss(default_collate(share)).backward()
            optimizer.step()
            own[rank] = flat(module)
        if step <= options.warm_up:
            anchor = own[0].clone()
        elif options.overlap:
            if flying and flying[0][0] == step:
                apply(*flying.pop(0)[1:])
            part = turns == step % every
            flying.append((step + options.overlap, part, own[:, part]))
        elif step % every == 0:
            settle()
        history.append(own.clone())
        if step in (VALIDATION, STEPS):
            settle()
    return torch.stack(history, 1), anchor


class Noting(Regression):
    def __init__(self):
        super().__init__()
        self.history, self.validated = [], None

    def on_train_batch_end(self, *_):
        self.history.append(flat(self))

    def validation_step(self, batch, index):
        self.validated = flat(self)


def train(options, module=None, **strategy):
    module = module or Noting()
    strategy = ring(**{"loss_aggregation": options, "bucket_cap_mb": 0, **strategy})
    trainer = make_trainer(RANKS, strategy, val_check_interval=VALIDATION)
    trainer.fit(module, loader(2 * RANKS * STEPS, 2), loader(RANKS, 1))
    return torch.stack(module.history), module.validated, flat(module)


def train_each(rank, backend):
    return {name: train(x, process_group_backend=backend) for name, x in SETTINGS.items()}


@pytest.mark.parametrize("backend", ["ring", "gloo"])
def test_it_equals_a_simulation(backend):
    results = ranks.run(train_each, RANKS, backend)
    for name, options in SETTINGS.items():
        histories, validated, finals = zip(*(each[name] for each in results), strict=True)
        expected, final = simulate(options)
        assert_same(torch.stack(histories), expected)
        assert_same(finals[0], final)
        assert_same([*validated, *finals], [validated[0]] * RANKS + [finals[0]] * RANKS, 0)


class Single(Noting):
    """In float32, which codecs take. It thaws a layer, and one rank draws after validation."""

    def __init__(self):
        super().__init__()
        self.float().net[0].requires_grad_(False)

    def loss(self, batch):
        return super().loss([part.float() for part in batch])

    def on_train_batch_start(self, batch, index):
        self.net[0].requires_grad_(index >= 6)

    def on_validation_end(self):
        if self.global_rank == 1:
            self.net[2].bias.data.add_(torch.rand(8))


def train_with_codecs(rank):
    options = {"bucket_cap_mb": 0.0001, "transport": "tcp"}
    codecs = "bf16", "int8", "int4"
    return [train(SETTINGS["overlapped"], Single(), compression=x, **options)[2] for x in codecs]


def test_codecs_apply_to_the_changes():
    first, *others = ranks.run(train_with_codecs, RANKS)
    assert_same(others, [first] * 2, 0)
    moved = (first[0] - flat(Single())).norm()
    int8, int4 = ((each - first[0]).norm() / moved for each in first[1:])
    assert 0 < int8 < 0.01
    assert int8 < int4 < 0.15


def resume_everywhere(rank, folder):
    options = LocalSGD(3, overlap=2, warm_up=2, outer_lr=0.8, outer_momentum=0.5)
    job = Job(
        loader=lambda _: DataLoader(Samples(46), 2, shuffle=True),
        module=lambda: Learner(schedule="train"),
        strategy={"loss_aggregation": options, "transport": "tcp", "compression": "int4"},
    )

    def saving(*steps):
        def save(trainer, *_):
            if trainer.global_step in steps:
                trainer.save_checkpoint(folder / f"{trainer.global_step}.ckpt")

        return LambdaCallback(on_train_batch_end=save)

    steps = 1, 2, 7, 12, 18
    unbroken, same = job.fit(rank, 2, saving(*steps)), []
    for step in steps:
        same.append(
            job.fit(rank, 2, saving(*steps), path=folder / f"{step}.ckpt").same_as(unbroken)
        )
    # Before a batch, when the last ones' logged values are still under way.
    unbroken = job.fit(rank, 2, saver := SaveAt(folder, on_train_batch_start=[8]))
    return [*same, job.fit(rank, 2, path=saver.paths[0]).same_as(unbroken)]


def test_a_resumed_run_ends_with_the_same_bits(tmp_path):
    assert ranks.run(resume_everywhere, 2, tmp_path) == [[True] * 6] * 2


class Logs(Regression):
    """Rank 1 stays in its sixth step until rank 0 has reached its tenth."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.metric = folder, MeanMetric()

    def training_step(self, batch, index):
        stage = self.trainer.state.stage.value
        if (self.global_rank, index) == (0, 9):
            (self.folder / stage).touch()
        while (self.global_rank, index) == (1, 5) and not (self.folder / stage).exists():
            time.sleep(0.01)
        self.metric(float(index))
        self.log(f"{stage} metric", self.metric, on_step=True, on_epoch=False)
        if index % 5 == 0:
            self.log(f"{stage} rare", float(index), on_step=True, on_epoch=False, sync_dist=True)
        value = float(10 * index + self.global_rank)
        self.log(stage, value, on_step=True, on_epoch=True, sync_dist=True)
        return self.loss(batch)

    validation_step = training_step


class Rows(CSVLogger):
    def log_metrics(self, metrics, step=None):
        self.__dict__.setdefault("rows", []).append((step, metrics))


def run_ahead(rank, folder, aggregation):
    logger = Rows(folder)
    strategy = ring(loss_aggregation=aggregation, timeout=20)
    trainer = make_trainer(2, strategy, logger=logger, log_every_n_steps=1)
    trainer.fit(Logs(folder), loader(80, 2), loader(80, 2))
    return logger.rows if rank == 0 else None


def test_a_step_does_not_wait_and_its_values_arrive_under_its_number(tmp_path):
    logged, _ = ranks.run(run_ahead, 2, tmp_path, LocalSGD(12, overlap=2, warm_up=0))

    def of(name):
        return [(step, row[name]) for step, row in logged if name in row]

    for stage in "train", "validate":
        assert of(f"{stage}_step") == [(step, 10 * step + 0.5) for step in range(20)]
        assert of(f"{stage} metric") == [(step, step) for step in range(20)]
        assert of(f"{stage} rare") == [(step, step - step % 5) for step in range(20)]
        assert of(f"{stage}_epoch") == [(19, 95.5)]


class Distilled(Noting):
    """Its teacher follows its weights. A hook resets a layer for good, and then the whole model."""

    def __init__(self):
        super().__init__()
        self.teacher = deepcopy(self.net).requires_grad_(False)
        self.net.insert(1, torch.nn.BatchNorm1d(8).double())

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].weight.requires_grad_(False).data.fill_(1)

    def on_train_batch_end(self, *_):
        self.teacher[0].bias.data.lerp_(self.net[0].bias.data, 0.5)
        self.trainer.should_stop |= (self.global_rank, self.global_step) == (0, self.stop_at)

    def on_train_epoch_end(self):
        if self.current_epoch == 2:
            self.net[-1].weight.data.fill_(2)


def distil(rank):
    found = []
    for aggregation, stop_at in (
        ("loss_only", 0),
        (LocalSGD(4, warm_up=3), 0),
        (LocalSGD(warm_up=3), 3),
    ):
        module, trainer = (
            Distilled(),
            make_trainer(2, ring(loss_aggregation=aggregation), max_epochs=3),
        )
        module.stop_at = stop_at
        trainer.fit(module, loader(40, 2), loader(4, 2))
        found.append((module.validated, flat(module)))
        if stop_at:
            assert trainer.global_step in (3, 4)
        else:
            assert module.net[0].weight.eq(1).all()
            assert module.net[-1].weight.eq(2).all()
    return found


def test_what_hooks_change_stands_and_is_the_same_on_every_rank():
    assert_same(*ranks.run(distil, 2), 0)


class Bypassing(Learner):
    """Half of its optimizer steps go past `global_step`."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.note(batch)
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        first, last = self.optimizers()
        first.step()
        last.optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(x.parameters(), lr=0.03) for x in (self.first, self.last)]


class Overflowing(Learner):
    def loss(self, batch):
        return super().loss(batch) * (1e9 if (self.global_rank, self.global_step) == (1, 4) else 1)


def resume_own_state(rank, folder):
    def job(module=Learner, **more):
        strategy = {"loss_aggregation": LocalSGD(3, warm_up=2)}
        data = DataLoader(Samples(62), 2, shuffle=True)
        return Job(loader=lambda _: data, module=module, strategy=strategy, **more)

    def scaled():
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}

    window = {"accumulate_grad_batches": 4, "val_check_interval": 8}
    jobs = {
        "direct steps": lambda: job(Bypassing),
        "scaler": lambda: job(Overflowing, trainer=scaled()),
        "sums": lambda: job(lambda: Learner(schedule="train"), trainer=window),
    }
    if averaging := getattr(callbacks, "EMAWeightAveraging", None):
        jobs["average"] = lambda: job(callbacks=lambda: [averaging(decay=0.5)])
    wrong = []
    for name, make in jobs.items():
        unbroken = make().fit(rank, 2, saver := SaveAt(folder / name, on_train_batch_end=[10]))
        wrong += [name] * (not make().fit(rank, 2, path=saver.paths[0]).same_as(unbroken))
    return wrong


def test_each_ranks_own_state_is_resumed(tmp_path):
    assert ranks.run(resume_own_state, 2, tmp_path) == [[], []]


def stop_and_differ(rank):
    def fit(hook):
        callback = LambdaCallback(on_train_batch_end=lambda t, m, *_: hook(t, m, t.global_step))
        trainer = make_trainer(2, ring(loss_aggregation="loss_only"), callbacks=[callback])
        trainer.fit(module := Regression(), loader(160, 2))
        return trainer.global_step, flat(module)

    def stop(who):
        def hook(trainer, module, step):
            trainer.should_stop |= step == 5 and rank in who

        return hook

    def freeze(trainer, module, step):
        module.net[2 * rank].bias.requires_grad_(step < 9)

    results = fit(stop([0, 1])), fit(stop([1]))
    with pytest.raises(MismatchError, match="trainable parameters"):
        fit(freeze)
    return results


def test_ranks_that_do_not_wait_still_stop_together_and_find_a_mismatch():
    first, second = ranks.run(stop_and_differ, 2)
    assert_same(first, second, 0)
    assert first[0][0] == 5
    assert 5 < first[1][0] <= 13


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"average_every": 4, "overlap": 5}, "overlap must be at most average_every"),
        ({"overlap": -1}, "overlap must be a whole number >= 0"),
        ({"warm_up": 1.5}, "warm_up must be a whole number >= 0"),
        ({"outer_lr": 0}, "outer_lr must be positive"),
        ({"outer_momentum": 1}, "outer_momentum must be below 1"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        LocalSGD(**arguments)
