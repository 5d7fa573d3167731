"""Drawn sizes, samplers, accumulation, loss modes and shares, against plain torch."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from harness import ranks
from harness.fitting import assert_same, make_trainer
from harness.orders import SEEDED, UNSEEDED, Noting, global_batches, numbered, ordered
from harness.unequal import splitting

KINDS = [*SEEDED, *UNSEEDED]
EPOCHS = 2


@dataclass
class Case:
    kind: str
    count: int
    batch_size: int
    window: int
    mode: str
    drop_last: bool
    shares: list | None = None
    batch_ranks: int | None = None


def draw_cases(seed, size, count, unequal):
    draw, cases = random.Random(seed), []
    for number in range(count):
        kind, batch_size = KINDS[(seed + number) % len(KINDS)], draw.randint(1, 4)
        samples = draw.randint(1, 4 * size * batch_size)
        drop_last = kind in SEEDED and samples > 2 * size * batch_size and draw.random() < 0.3
        mode = draw.choice(["mean", "mean", "sum", "samples", "weighted"])
        cases.append(Case(kind, samples, batch_size, draw.randint(1, 3), mode, drop_last))
        if unequal:
            cases[-1].shares = [draw.uniform(1, 5) for _ in range(size)] if number % 3 else None
            cases[-1].batch_ranks = None if number % 3 == 1 else size + draw.randint(1, 2)
            cases[-1].count += 2 * batch_size
    return cases


def fit_each(rank, size, cases):
    results = []
    for case in cases:
        for seed in torch.manual_seed, np.random.seed, random.seed:
            seed(rank)
        module = Noting(case.mode)
        strategy = splitting(case.batch_ranks, loss_aggregation=case.mode, batch_shares=case.shares)
        trainer = make_trainer(
            size, strategy, max_epochs=EPOCHS, accumulate_grad_batches=case.window
        )
        trainer.fit(
            module, ordered(case.kind, case.count, case.batch_size, drop_last=case.drop_last)
        )
        results.append((module.seen, module.weight.detach()))
    return results


def expected_batches(case, size):
    batch_size = (case.batch_ranks or size) * case.batch_size
    loader = ordered(case.kind, case.count, batch_size, drop_last=case.drop_last)
    for epoch in range(EPOCHS):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        yield [sorted(batch[2].tolist()) for batch in loader]


def one_process(case, epochs):
    module, data = Noting(), numbered(case.count)
    optimizer = module.configure_optimizers()
    for batches in epochs:
        for start in range(0, len(batches), case.window):
            window = batches[start : start + case.window]
            rows = data[[index for batch in window for index in batch]]
            if case.mode == "mean":
                loss = sum(module.errors(data[batch]).mean() for batch in window) / case.window
            elif case.mode == "sum":
                loss = module.errors(rows).sum() / case.window
            else:
                tokens = rows[2] % 3 + 1 if case.mode == "weighted" else torch.ones_like(rows[2])
                loss = (module.errors(rows) * tokens).sum() / tokens.sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return module.weight.detach()


def check(seed, size, count, unequal=False):
    cases = draw_cases(seed, size, count, unequal)
    for case, *results in zip(cases, *ranks.run(fit_each, size, size, cases), strict=True):
        batches = global_batches(seen for seen, _ in results)
        epochs = [[x for at, x in batches.items() if at[1] == epoch] for epoch in range(EPOCHS)]
        if case.kind in SEEDED:
            assert epochs == list(expected_batches(case, size)), case
        else:
            for own in epochs:
                assert sorted(i for batch in own for i in batch) == list(range(case.count)), case
        for _, weight in results:
            assert torch.allclose(weight, one_process(case, epochs), rtol=0, atol=1e-9), case
            assert_same(weight, results[0][1], tolerance=0)


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_equal_one_process(size):
    check(size, size, len(KINDS))


def test_so_they_do_with_unequal_shares():
    check(1, 3, len(KINDS), unequal=True)


@pytest.mark.long
@pytest.mark.parametrize("unequal", [False, True])
@pytest.mark.parametrize("seed", range(10, 25))
def test_ranks_equal_one_process_in_many_draws(seed, unequal):
    check(seed, seed % 5 + 1, 4 * len(KINDS), unequal)
