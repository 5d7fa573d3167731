"""Under torch.compile, buckets leave while backward still runs."""

import torch
from functorch.compile import make_boxed_func
from harness import ranks
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, ring, rows
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.data import DataLoader

from lightning_ringstrategy.parallel.exchange import Exchange


class Wide(Regression):
    """Each of its three inner layers fills a bucket."""

    def __init__(self):
        super().__init__()
        inner = (layer for _ in range(3) for layer in (nn.Linear(400, 400), nn.Tanh()))
        self.net = nn.Sequential(nn.Linear(4, 400), *inner, nn.Linear(400, 2)).double()


def fit_compiled(rank):
    events, start_mean = [], Exchange.start_mean
    Exchange.start_mean = lambda *args: events.append("bucket") or start_mean(*args)

    def compiler(name):
        return lambda graph, _: make_boxed_func(lambda *args: events.append(name) or graph(*args))

    module = Wide()
    backend = aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))
    module.loss = torch.compile(module.loss, backend=backend)
    strategy = ring(transport="tcp", bucket_cap_mb=1.3)
    trainer = make_trainer(2, strategy, use_distributed_sampler=False)
    trainer.fit(module, DataLoader(rows(12)[rank::2], 2))
    return flat(module), events[len(events) - events[::-1].index("forward") :]


def test_on_a_network_the_first_bucket_leaves_before_the_last_gradients_are_computed():
    module = Wide()
    optimizer = module.configure_optimizers()
    for batch in loader(12, 4):
        optimizer.zero_grad()
        module.loss(batch).backward()
        optimizer.step()
    for found, last_step in ranks.run(fit_compiled, 2):
        assert_same(found, flat(module))
        assert "backward" in last_step[last_step.index("bucket") :]
