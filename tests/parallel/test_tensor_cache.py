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
    census = TensorCache(root, kind)
    for _ in range(200):
        change(root, draw)
        named = census.named()
        expected = [(name, id(tensor)) for name, tensor in getattr(root, f"named_{kind}")()]
        assert [(name, id(tensor)) for name, tensor in named.items()] == expected
        assert census.named() is named


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_takes_a_scripted_module():
    root = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(1, 1))))
    census = TensorCache(root, "parameters")
    assert list(census.named()) == list(census.named()) == ["0.0.weight", "0.0.bias"]
