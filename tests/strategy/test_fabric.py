"""Loops that people write with Fabric, on 3 ranks, against the same loop in plain torch."""

import copy
import os
import warnings
from functools import partial

import pytest
import torch
from harness import devices, ranks, stand_in
from harness.fabric_loops import (
    BATCH,
    LOOPS,
    RANKS,
    OneProcess,
    accumulating,
    clipping_values,
    data,
    gan,
    launched,
    plain,
    seeded,
    sgd,
    with_sgd,
)
from harness.fitting import assert_same, flat, mlp, noise, rows
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from lightning_ringstrategy import FabricRingStrategy, LossOnly, MismatchError, RingError
from lightning_ringstrategy.parallel.exchange import Exchange


def run_loops(rank):
    warnings.filterwarnings("error", ".*drop_last")
    return {name: seeded(loop, launched(**options)) for name, (loop, options) in LOOPS.items()}


@pytest.fixture(scope="module")
def trained():
    return ranks.run(run_loops, RANKS)


@pytest.mark.parametrize("name", LOOPS)
def test_the_ranks_compute_what_one_process_does(trained, name):
    assert_same(trained[0][name], seeded(LOOPS[name][0], OneProcess()))
    assert all(torch.equal(each[name], trained[0][name]) for each in trained)


def epochs_of_indices(fabric):
    seen = {}
    samplers = {"shuffled": {"shuffle": True}, "drawn": {"sampler": SubsetRandomSampler(range(13))}}
    for name, arguments in samplers.items():
        torch.manual_seed(fabric.global_rank)
        loader = fabric.setup_dataloaders(DataLoader(range(13), BATCH, **arguments))
        assert (len(loader), loader.batch_size, loader.dataset) == (3, BATCH, range(13))
        seen[name] = [
            [(batch.tolist(), fabric.strategy.is_repeat) for batch in loader] for _ in range(2)
        ]
    own = DistributedSampler(range(4), RANKS, fabric.global_rank, shuffle=False)
    seen["own"] = list(fabric.setup_dataloaders(DataLoader(range(4), None, sampler=own)))
    whole = DataLoader(range(4), None)
    seen["whole"] = list(fabric.setup_dataloaders(whole, use_distributed_sampler=False))
    return seen


def collectives(fabric):
    rank = fabric.global_rank
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # Fabric waits here in a Gloo group
    with fabric.rank_zero_first():
        fabric.strategy.align()
    fabric.barrier()
    leaf = torch.tensor(1.0, requires_grad=True)
    fabric.all_gather(leaf * (rank + 1), sync_grads=True).sum().backward()
    return (
        fabric.all_gather({"x": torch.tensor([rank, 7])})["x"].tolist(),
        [fabric.all_reduce(rank**2, reduce_op=op).item() for op in ("sum", "max")],
        fabric.all_reduce(rank + 0.5).item(),
        fabric.broadcast({"from": rank}, src=2),
        leaf.grad.item(),
    )


def count_waits(fabric, accumulate=1, clips=True):
    """Blocking calls of steps 3 to 6. Buckets and buffers travel beside them."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model, optimizer = with_sgd(fabric, model)
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        for name in "gather", "copy_from":
            stock = getattr(Exchange, name)
            patch.setattr(Exchange, name, lambda *a, f=stock, **k: (calls.append(1), f(*a, **k))[1])
        for number, (x, _) in enumerate(data(fabric, 6 * 7 * accumulate)):
            if number == 2 * accumulate:
                calls.clear()
            if number == 6 * accumulate:
                return len(calls), torch.cat([x.flatten() for x in model.buffers()])
            is_last = (number + 1) % accumulate == 0
            with fabric.no_backward_sync(model, enabled=not is_last):
                fabric.backward(model(x.float()).pow(3).mean())
            if is_last:
                if clips:
                    fabric.clip_gradients(model, optimizer, max_norm=1)
                optimizer.step()
                optimizer.zero_grad()


def in_float16(fabric):
    """Rank 1's second loss overflows. The fourth batch has no rows for it."""
    model, optimizer = with_sgd(fabric, mlp().float())
    scales = []
    for number, (x, y) in enumerate(data(fabric, 19)):
        factor = 1e30 if (number, fabric.global_rank) == (1, 1) else 1
        optimizer.zero_grad()
        fabric.backward(mse_loss(model(x), y.float()) * factor)
        fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False)
        optimizer.step()
        scales.append(scaler.get_scale() if (scaler := fabric.strategy.precision.scaler) else 0)
    return flat(model).double(), scales


def scaled():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))


def in_bfloat16(fabric):
    model, optimizer = with_sgd(fabric, mlp().float())
    for x, y in data(fabric, 13):
        optimizer.zero_grad()
        fabric.backward(mse_loss(model(x), y.float()))
        optimizer.step()
    return flat(model).double()


def mistake(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with pytest.raises(RuntimeError) as caught:
            make()
    return caught.value


def drift():
    fabric = launched(verify_every=2)
    model, optimizer = with_sgd(fabric)
    copy.deepcopy(model)
    optimizer.param_groups[0]["lr"] *= 2 if fabric.global_rank == 1 else 1
    for number in range(2):
        fabric.backward(model(noise(number, 2, 4)).sum())
        optimizer.step()


def peek_on_one_rank():
    fabric = launched()
    model, _ = with_sgd(fabric)
    loader = data(fabric, 12, shuffle=True)
    if fabric.global_rank == 0:
        next(iter(loader))
    for x, _ in loader:
        fabric.backward(model(x).sum())


def local_without_optimizer():
    fabric = launched(loss_aggregation="local_sgd")
    fabric.backward(fabric.setup(mlp())(noise(0, 2, 4)).sum())


def by_hand_after_a_backward_pass():
    fabric = launched(loss_aggregation="sum")
    model, optimizer = with_sgd(fabric)
    fabric.backward(model(noise(0, 2, 4)).sum())
    optimizer.step()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()


def doubtful_loops():
    fabric = launched()
    model, _ = with_sgd(fabric)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = iter(data(fabric, 7))
        first, _ = next(batches), next(batches)
        fabric.backward(model(first[0]).sum())
        batches.close()
        for (x, _), _ in zip(data(fabric, 7), data(fabric, 12), strict=True):
            fabric.backward(model(x).sum())
    return [str(warning.message) for warning in caught]


def run_the_rest(rank):
    warnings.filterwarnings("ignore", "This is not synchronous")
    return {
        "indices": epochs_of_indices(launched()),
        "collectives": collectives(launched()),
        "waits": count_waits(launched()),
        "waits by samples": count_waits(launched(loss_aggregation="samples")),
        "waits of a window": count_waits(launched(), accumulate=3),
        "waits with GradScaler": count_waits(launched(plugins=scaled()), clips=False),
        "waits of local SGD": count_waits(launched(loss_aggregation="loss_only")),
        "loss_only": plain(launched(loss_aggregation=LossOnly(2)), count=25),
        "local clipping": [
            loop(launched(loss_aggregation="loss_only"))
            for loop in (partial(clipping_values, limit=100), partial(plain, epochs=1))
        ],
        "float16": in_float16(launched(plugins=scaled())),
        "local float16": in_float16(launched(plugins=scaled(), loss_aggregation="loss_only")),
        "bfloat16": in_bfloat16(launched("bf16-mixed")),
        "warnings": doubtful_loops(),
        "drift": mistake(drift),
        "peek": mistake(peek_on_one_rank),
        "no weight": mistake(lambda: plain(launched(loss_aggregation="weighted"))),
        "no optimizer": mistake(local_without_optimizer),
        "by hand": mistake(by_hand_after_a_backward_pass),
        "plain backward": mistake(lambda: launched().setup(mlp())(noise(0, 4)).sum().backward()),
        "options": mistake(lambda: launched(verify_every=10 + (rank == 2))),
        "models": mistake(lambda: launched().setup(nn.Linear(2, 2 + (rank == 2)))),
    }


@pytest.fixture(scope="module")
def found():
    results = ranks.run(run_the_rest, RANKS)
    return {name: [each[name] for each in results] for name in results[0]}


@pytest.mark.parametrize("kind", ["shuffled", "drawn"])
def test_an_epoch_has_each_sample_once(found, kind):
    orders = []
    for epoch in range(2):
        shares = [each[kind][epoch] for each in found["indices"]]
        real = [x for share in shares for batch, repeats in share if not repeats for x in batch]
        assert sorted(real) == list(range(13))
        assert [share[-1] for share in shares[1:]] == [(shares[0][-1][0], True)] * 2
        orders.append(real)
    assert orders[0] != orders[1]


def test_loaders_that_the_user_has_split_are_left_alone(found):
    assert [each["own"] for each in found["indices"]] == [[0, 3], [1, 0], [2, 1]]
    assert [each["whole"] for each in found["indices"]] == [[0, 1, 2, 3]] * 3


def test_collectives(found):
    same = [[0, 7], [1, 7], [2, 7]], [5, 4], 1.5, {"from": 2}
    assert found["collectives"] == [(*same, 3.0 * (rank + 1)) for rank in range(3)]


@pytest.mark.parametrize(
    ("name", "per_step"),
    [
        ("waits", 1),
        ("waits by samples", 1),
        ("waits with GradScaler", 1),
        ("waits of a window", 2),
        ("waits of local SGD", 0),
    ],
)
def test_how_often_a_step_blocks(found, name, per_step):
    assert [count for count, _ in found[name]] == [4 * per_step] * RANKS


def test_buffers_follow_rank_0(found):
    buffers = [each for _, each in found["waits"]]
    assert buffers[0][-1] == 6
    assert all(map(buffers[0].equal, buffers))


def test_loss_only_is_local_sgd(found):
    models, samples, steps = [mlp() for _ in range(RANKS)], rows(25), 0
    optimizers = [sgd(model.parameters()) for model in models]
    for start in [*range(0, 25, 6)] * 2:
        batch, steps = samples[start : start + 6], steps + 1
        for rank, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            if own := batch[rank::RANKS]:
                x, y = map(torch.stack, zip(*own, strict=True))
                optimizer.zero_grad()
                (mse_loss(model(x), y) * len(own) * RANKS / len(batch)).backward()
                optimizer.step()
        if steps % 2 == 0 or start == 24:
            mean = torch.stack(list(map(flat, models))).mean(0)
            for model in models:
                nn.utils.vector_to_parameters(mean.clone(), model.parameters())
    for parameters in found["loss_only"]:
        assert_same(parameters, flat(models[0]))


def test_under_local_sgd_a_rank_with_no_rows_may_clip(found):
    for clipped_loosely, unclipped in found["local clipping"]:
        assert clipped_loosely.equal(unclipped)


def test_one_ranks_overflow_skips_the_step_on_all(found):
    model = mlp()
    optimizer = sgd(model.parameters())
    for number, (x, y) in enumerate(data(OneProcess(), 19)):
        if number != 1:
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    for parameters, scales in found["float16"]:
        assert scales == [64, 32, 32, 32]
        assert parameters.equal(found["float16"][0][0])
        assert_same(parameters, flat(model), 1e-3)


def test_under_local_sgd_each_rank_has_its_own_scale(found):
    assert [scales[-1] for _, scales in found["local float16"]] == [64, 32, 64]
    assert all(
        parameters.equal(found["local float16"][0][0]) for parameters, _ in found["local float16"]
    )


def test_bfloat16(found):
    model, optimizer = with_sgd(OneProcess())
    for x, y in data(OneProcess(), 13):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
    assert all(map(found["bfloat16"][0].equal, found["bfloat16"]))
    assert 1e-6 < (found["bfloat16"][0] - flat(model)).abs().max() < 5e-3


def test_rank_0_warns_if_a_short_batchs_weights_are_in_doubt(found):
    (ahead, unequal), *others = found["warnings"]
    assert "fetches ahead" in ahead
    assert "several loaders" in unequal
    assert others == [[], []]


@pytest.mark.parametrize(
    ("name", "kind", "words", "faulty"),
    [
        ("drift", MismatchError, "parameter model_0.0.weight on rank 1 differs", (1,)),
        ("peek", MismatchError, "the order of a shuffled loader", (0,)),
        ("no weight", RingError, "the weight is missing", (0, 1, 2)),
        ("no optimizer", RuntimeError, "fabric.setup_optimizers", None),
        ("by hand", RingError, "gradients were set by hand", (0, 1, 2)),
        ("plain backward", RuntimeError, "call `fabric.backward(loss)`", None),
        ("options", MismatchError, "verify_every", (2,)),
        ("models", MismatchError, "the model", (2,)),
    ],
)
def test_a_mistake_raises_on_every_rank(found, name, kind, words, faulty):
    for error in found[name]:
        assert type(error) is kind
        assert words in str(error)
        assert getattr(error, "ranks", None) == faulty


def on_a_device(rank, device):
    accelerator = stand_in.StandInAccelerator() if device == devices.STAND_IN else device
    strategy = FabricRingStrategy(timeout=60, bucket_cap_mb=0)
    fabric = Fabric(accelerator=accelerator, devices=1, num_nodes=2, strategy=strategy)
    fabric.launch()
    parameters = accumulating(fabric)
    return parameters.device.type, parameters.cpu()


@pytest.mark.parametrize("device", [devices.STAND_IN, devices.CUDA])
def test_on_a_device(device):
    for kind, parameters in devices.run_on(device, on_a_device):
        assert kind == device
        assert_same(parameters, accumulating(OneProcess()))


def compiled(fabric, graphs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 400), *(nn.Linear(400, n) for n in (400, 400, 2))).double()
    optimizer = sgd(model.parameters())
    if graphs is not None:
        model = torch.compile(model, backend=lambda graph, _: graphs.append(1) or graph)
    model, optimizer = fabric.setup(model, optimizer)
    for x, y in data(fabric, 12):
        optimizer.zero_grad()
        fabric.backward(mse_loss(model(x), y))
        optimizer.step()
    return flat(model)


def compile_over_tcp(rank):
    return compiled(launched(transport="tcp", bucket_cap_mb=1), graphs := []), len(graphs)


@pytest.mark.long
def test_a_compiled_model_is_split_at_its_buckets():
    for parameters, graphs in ranks.run(compile_over_tcp, RANKS):
        assert graphs > 1
        assert_same(parameters, compiled(OneProcess(), None))


def on_gloo(rank):
    return seeded(gan, launched(process_group_backend="gloo"))


@pytest.mark.long
def test_gloo_may_carry_the_bytes():
    for parameters in ranks.run(on_gloo, RANKS):
        assert_same(parameters, seeded(gan, OneProcess()))


def test_options_are_checked_as_the_trainers_are():
    FabricRingStrategy(find_unused_parameters=True)
    with pytest.raises(TypeError, match="FabricRingStrategy has no option 'shard_optimizer'"):
        FabricRingStrategy(shard_optimizer=True)
    with pytest.raises(ValueError, match="compression"):
        FabricRingStrategy(compression="int3")
