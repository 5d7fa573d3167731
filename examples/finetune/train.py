"""Fine-tunes a pretrained language model on texts of very different lengths, on two CPU ranks.

Each loss is weighted by its number of tokens, so every token counts the same, whichever rank and
batch it falls in. The curve is then that of one process with all of a step's texts in one batch.

python examples/finetune/train.py                        # distilgpt2, on the Python manual
python examples/finetune/train.py data.path=texts.txt    # your own, with blank lines between them
python examples/finetune/train.py model.name=openai-community/gpt2
"""

import csv
import os
import re
import sys
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import NoReturn

import hydra
import lightning
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import instantiate, to_absolute_path
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure
from omegaconf import DictConfig
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, RandomSampler

from lightning_ringstrategy import RingStrategy
from lightning_ringstrategy.versions import hydra_arguments

try:
    import transformers
except ModuleNotFoundError as error:
    sys.exit(f"{error}. This recipe needs an extra: pip install 'lightning-ringstrategy[finetune]'")

PADDING = -100  # the target that cross_entropy ignores


def refuse(message: str) -> NoReturn:
    """Hydra goes on to a sweep's next job after an exception, but not after an exit."""
    sweeping = HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN
    raise ValueError(message) if sweeping else SystemExit(message)


def read_texts(path: str | None) -> list[str]:
    if path is None:
        content = "\n\n".join(topics.values())
    else:
        path = to_absolute_path(os.path.expanduser(str(path)))
        try:
            content = Path(path).read_text(encoding="utf-8-sig")
        except OSError as error:
            refuse(f"data.path: cannot read {path}: {error.strerror}.")
        except UnicodeDecodeError as error:
            refuse(f"data.path: {path} is not UTF-8 text ({error}). Save it as UTF-8.")
        if "\0" in content:
            refuse(f"data.path: {path} has NUL bytes, as UTF-16 text has. Save it as UTF-8.")
    paragraphs = (paragraph.strip() for paragraph in re.split(r"\n\s*\n", content))
    # A repeated text would leak into the validation set.
    texts = list(dict.fromkeys(filter(None, paragraphs)))
    if len(texts) < 2:
        refuse(
            f"data.path: {path} has {len(texts)} different texts, and training and validation "
            "need one each. Put a blank line between texts."
        )
    return texts


def load(name: str) -> tuple[transformers.PreTrainedTokenizerBase, transformers.PreTrainedModel]:
    if Path(folder := to_absolute_path(os.path.expanduser(name))).is_dir():
        name = folder
    try:
        # Many models are stored in 16 bits, too few to hold a small update.
        network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return transformers.AutoTokenizer.from_pretrained(name), network
    except (OSError, ValueError) as error:
        refuse(f"model.name: cannot load {name} as a causal language model: {error}")


def encode(
    texts: list[str], tokenizer: transformers.PreTrainedTokenizerBase, max_length: int
) -> list[Tensor]:
    """Pieces overlap by one token, so that each token after a text's first is a target once."""
    ended = [text + tokenizer.eos_token for text in texts]
    return [
        torch.tensor(tokens[start : start + max_length + 1])
        for tokens in tokenizer(ended, verbose=False).input_ids
        for start in range(0, len(tokens) - 1, max_length)
    ]


def pad(pieces: list[Tensor]) -> Tensor:
    return pad_sequence(pieces, batch_first=True, padding_value=PADDING)


def loaders(
    texts: list[str],
    tokenizer: transformers.PreTrainedTokenizerBase,
    data: DictConfig,
    batches: int,
) -> tuple[DataLoader, DataLoader]:
    """Lightning deals the texts out to the ranks."""
    texts = [texts[index] for index in torch.randperm(len(texts))]
    held_out = max(1, min(data.validation_size, len(texts) // 10))
    training = encode(texts[held_out:], tokenizer, data.max_length)
    # Sorted, a batch needs little padding.
    validation = sorted(encode(texts[:held_out], tokenizer, data.max_length), key=len)
    # Just enough for the run, which is then one epoch. None comes again before all have come.
    drawn = [training[i] for i in RandomSampler(training, num_samples=batches * data.batch_size)]
    return (
        DataLoader(drawn, data.batch_size, shuffle=True, collate_fn=pad),
        DataLoader(validation, data.batch_size, collate_fn=pad),
    )


class FineTuner(lightning.LightningModule):
    def __init__(
        self, network: transformers.PreTrainedModel, learning_rate: float, *, weighted: bool = False
    ) -> None:
        super().__init__()
        self.network = network
        self.learning_rate = learning_rate
        self.weighted = weighted

    def loss(self, batch: Tensor) -> tuple[Tensor, int]:
        """The mean over the batch's targets, and their number."""
        inputs, targets = batch[:, :-1], batch[:, 1:]
        mask = inputs != PADDING
        logits = self.network(inputs * mask, attention_mask=mask, use_cache=False).logits
        loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        return loss, int((targets != PADDING).sum())

    def training_step(self, batch: Tensor) -> dict[str, Tensor | int]:
        loss, tokens = self.loss(batch)
        # The other modes refuse a weight, as they would not use it.
        return {"loss": loss, "weight": tokens} if self.weighted else {"loss": loss}

    def on_loss_aggregated(self, loss: float, weight: float) -> None:
        # Once for each optimizer step, over all ranks and accumulated batches.
        self.log("train_loss", loss, prog_bar=True)
        self.log("weight", weight)

    def validation_step(self, batch: Tensor) -> None:
        loss, tokens = self.loss(batch)
        # Lightning weighs its mean by `batch_size`.
        self.log("val_loss", loss, batch_size=tokens, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate, fused=True)


def plot_losses(metrics: Path, title: str, path: Path) -> None:
    rows = list(csv.DictReader(metrics.read_text().splitlines()))
    figure = Figure(figsize=(7, 4), layout="constrained")
    chart = figure.subplots()
    for name, style in [("train_loss", "-"), ("val_loss", "o-")]:
        # The first row is the validation before any step.
        logged = [(int(row["step"]) + (row is not rows[0]), row.get(name)) for row in rows]
        steps, losses = [s for s, v in logged if v], [float(v) for _, v in logged if v]
        chart.plot(steps, losses, style, label=name, linewidth=1)
    chart.set(xlabel="step", ylabel="cross-entropy (nats a token)", title=title)
    chart.grid(alpha=0.3)
    chart.legend()
    figure.savefig(path, dpi=130)


@hydra.main(config_path=".", config_name="config", **hydra_arguments())
def main(config: DictConfig) -> float:
    """Returns the last validation loss, for a sweeper."""
    # The texts are in memory, so loader workers would only take cores from the ranks.
    warnings.filterwarnings("ignore", ".*does not have many workers")
    # Lightning's own use of a deprecated torch class, which no caller can change.
    warnings.filterwarnings("ignore", ".*LeafSpec.*is deprecated")
    # Evaluation mode is the one switch for dropout that every model has.
    warnings.filterwarnings("ignore", ".*in eval mode at the start of training")
    transformers.logging.disable_progress_bar()  # each rank would draw its own
    texts = read_texts(config.data.path)
    tokenizer, network = load(config.model.name)
    longest = getattr(network.config, "max_position_embeddings", sys.maxsize)
    if not 1 <= config.data.max_length <= longest:
        refuse(f"data.max_length must be from 1 to {longest} for {config.model.name}.")
    if config.data.validation_size < 1:
        refuse("data.validation_size must be 1 or more.")
    weighted = str(config.strategy.loss_aggregation).lower() == "weighted"
    model = FineTuner(network, config.model.learning_rate, weighted=weighted)
    model.train(config.model.dropout)
    trainer = instantiate(config.trainer, _convert_="all")
    if not isinstance(trainer.strategy, RingStrategy):
        refuse("trainer.strategy: only the ring can weigh the ranks' losses.")
    if not isinstance(trainer.logger, CSVLogger):
        refuse("trainer.logger must be a CSVLogger: the plot is drawn from its file.")
    # Every rank runs this script. The same seed gives them the same texts to share out.
    lightning.seed_everything(config.seed, verbose=False)
    batches = trainer.max_steps * trainer.accumulate_grad_batches * trainer.world_size
    training, validation = loaders(texts, tokenizer, config.data, batches)

    (before,) = trainer.validate(model, validation, verbose=False)
    trainer.fit(model, training, validation)

    if trainer.is_global_zero:
        output = Path(HydraConfig.get().runtime.output_dir)
        metrics = Path(trainer.logger.log_dir, "metrics.csv")
        plot_losses(metrics, config.model.name, output / "loss.png")
        network.save_pretrained(output / "model")
        tokenizer.save_pretrained(output / "model")
        after = trainer.callback_metrics
        print(f"\nValidation loss: {before['val_loss']:.3f} before, {after['val_loss']:.3f} after")
        print(f"Model:     {output / 'model'}")
        print(f"Loss plot: {output / 'loss.png'}")
    return float(trainer.callback_metrics.get("val_loss", before["val_loss"]))


if __name__ == "__main__":
    main()
