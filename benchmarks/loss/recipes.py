"""The recipes, as runs that validate only at their end and write nothing."""

import tempfile
from pathlib import Path

import hydra
import lightning
import torch
from omegaconf import DictConfig

from examples.gpt import train as gpt
from examples.heat import train as heat

_QUIET = [
    "trainer.val_check_interval=1.0",  # each validation would force one more average
    "trainer.callbacks=[]",
    "+trainer.enable_progress_bar=false",
]


def compose(recipe: str, overrides: list[str]) -> DictConfig:
    folder = Path({"gpt": gpt, "heat": heat}[recipe].__file__).parent
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        return hydra.compose("config", [*_QUIET, *overrides])


def train_gpt(config: DictConfig) -> lightning.Trainer:
    lightning.seed_everything(config.seed, verbose=False)
    text = gpt.read_text(config.data.path, config.model.context)
    model = gpt.GPT("".join(sorted(set(text))), **config.model)
    config.trainer.logger = False
    trainer = hydra.utils.instantiate(config.trainer, _convert_="all")
    context, size = config.model.context, config.data.batch_size
    trainer.fit(model, gpt.Windows(model.encode(text), context=context, batch_size=size))
    return trainer


def train_heat(config: DictConfig) -> lightning.Trainer:
    torch.manual_seed(config.seed + 1)
    validation = heat.plates(config.data.validation_size, config.data.grid)
    with tempfile.TemporaryDirectory() as folder:
        config.trainer.logger.save_dir, config.trainer.log_every_n_steps = folder, 100
        return heat.train(config, validation)


RECIPES = {"gpt": train_gpt, "heat": train_heat}
