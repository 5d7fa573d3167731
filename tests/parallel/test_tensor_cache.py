import random

import pytest
import torch
from torch import nn

from lightning_ringstrategy.parallel.tensor_cache import TensorCache


def change(root, draw):
    module, other = draw.choice(list(root.modules())), draw.choice(list(root.modules()))
    name = draw.choice("abc")
    match draw.randrange(7):
        case 0:
            setattr(module, f"p{name}", nn.Parameter(torch.ones(1)))
        case 1:
            module.register_buffer(f"b{name}", draw.choice([torch.ones(1), None]))
        case 2:
            module.add_module(f"m{name}", nn.Linear(1, 1))
        case 3 if table := draw.choice([module._parameters, module._buffers, module._modules]):
            table.popitem()
        case 4 if module._parameters:  # renamed, or moved to another module
            other._parameters[f"p{name}"] = module._parameters.popitem()[1]
        case 5 if module._parameters:  # tied
            other._parameters[f"p{name}"] = next(iter(module._parameters.values()))
        case 6:  # as `del` on a Sequential does
            module._modules = dict(list(module._modules.items())[1:])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", ["parameters", "buffers"])
def test_it_follows_every_change_to_a_module(kind, seed):
    draw, root = random.Random(seed), nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    cache = TensorCache(root, kind)
    for _ in range(200):
        change(root, draw)
        named = cache.named()
        expected = [(name, id(tensor)) for name, tensor in getattr(root, f"named_{kind}")()]
        assert [(name, id(tensor)) for name, tensor in named.items()] == expected
        assert cache.named() is named


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda x: torch.jit.trace(x, torch.ones(1))])
def test_it_follows_a_scripted_module(convert):
    root = nn.Sequential(convert(nn.Linear(1, 1)))
    cache = TensorCache(root, "parameters")
    assert list(cache.named()) == ["0.weight", "0.bias"]
    assert cache.named() is cache.named()
    root[0].bias = bias = nn.Parameter(torch.ones(1))
    assert cache.named()["0.bias"] is bias
