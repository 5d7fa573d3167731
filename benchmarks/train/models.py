"""What the training benchmark trains. Each `Model` is built on the ranks, from a common seed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import lightning
import torch
from omegaconf import OmegaConf
from torch import Tensor, nn

from benchmarks.common.team import ROOT
from examples.gpt.train import GPT

TOKENS = 128
RECIPE = OmegaConf.load(ROOT / "examples/gpt/config.yaml")


@dataclass(frozen=True, kw_only=True)
class Model:
    module: Callable[[], lightning.LightningModule]
    batch: Callable[[], Tensor]  # a new one at each call
    clip: float | None = None
    shared_device: str | None = None  # an accelerator, whose first device every rank takes


class Transformer(GPT):
    """The recipe's network, with torch's default AdamW and nothing logged."""

    def training_step(self, windows: Tensor) -> Tensor:
        return self.loss(windows)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.learning_rate)


class SmallTensors(lightning.LightningModule):
    WIDTH = 32

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(self.WIDTH, self.WIDTH) for _ in range(tensors // 2))

    def training_step(self, x: Tensor) -> Tensor:
        # Residual and scaled, or the gradients of so deep a network would vanish into denormals.
        for layer in self.layers:
            x = x.add(layer(x), alpha=1 / len(self.layers))
        return x.square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


def transformer(width: int, context: int = TOKENS) -> Model:
    """The vocabulary grows with the width, so the parameters go as its square."""
    vocabulary = 16 * width
    return Model(
        module=partial(Transformer, _alphabet(vocabulary), context, width, 8, 6, 1e-4),
        batch=partial(torch.randint, vocabulary, (1, context + 1)),
    )


def varying_shapes(width: int, context: int) -> Model:
    def batch() -> Tensor:
        rows, tokens = int(torch.randint(1, 5, ())), int(torch.randint(1, context + 1, ()))
        return torch.randint(16 * width, (rows, tokens + 1))

    return Model(module=transformer(width, context).module, batch=batch)


def small_tensors(count: int) -> Model:
    return Model(
        module=partial(SmallTensors, count), batch=partial(torch.randn, 8, SmallTensors.WIDTH)
    )


def gpt_recipe(**changes: int) -> Model:
    characters = 100  # about as many as the Python manual has
    shape = (RECIPE.data.batch_size, RECIPE.model.context + 1)
    return Model(
        module=partial(GPT, _alphabet(characters), **{**RECIPE.model, **changes}),
        batch=partial(torch.randint, characters, shape),
        clip=RECIPE.trainer.gradient_clip_val,
    )


def distilgpt2(**changes: int) -> Model:
    """The fine-tuning recipe's module. distilgpt2 is GPT-2 with six layers."""

    def module() -> lightning.LightningModule:
        from examples.finetune.train import FineTuner, transformers  # slow, and an extra

        config = transformers.GPT2Config(**{"n_layer": 6, **changes})
        return FineTuner(transformers.GPT2LMHeadModel(config), 1e-4)

    return Model(module=module, batch=partial(torch.randint, 50257, (1, 64 + 1)), clip=1.0)


def _alphabet(size: int) -> str:
    return "".join(map(chr, range(size)))
