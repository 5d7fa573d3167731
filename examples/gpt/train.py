"""Trains a small GPT to continue a text, one character at a time, on two CPU ranks.

python examples/gpt/train.py                       # the Python manual, over the ring
python examples/gpt/train.py data.path=book.txt    # your own text
python examples/gpt/train.py "data.path='~/book (1).txt'"    # quoted for the shell and for Hydra
python examples/gpt/train.py strategy/transport=tcp strategy.bucket_cap_mb=1
python examples/gpt/train.py strategy=ddp          # stock DDP gives the same curve
python examples/gpt/train.py -m model.learning_rate=1e-3,4e-3 trainer.devices=1,2
python examples/gpt/train.py checkpoint_dir=saved ckpt_path=last    # run it again to resume
"""

import csv
import math
import os
import warnings
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NoReturn

import hydra
import lightning
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import instantiate, to_absolute_path
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from matplotlib.figure import Figure
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset

from lightning_ringstrategy import EmergencyCheckpoint, RingStrategy
from lightning_ringstrategy.versions import hydra_arguments

HELD_OUT = 10  # the last tenth of the text is for validation
GREEDY_BELOW = 1e-6  # dividing by a lower temperature could overflow


def refuse(message: str) -> NoReturn:
    """Hydra goes on to a sweep's next job after an exception, but not after an exit."""
    sweeping = HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN
    raise ValueError(message) if sweeping else SystemExit(message)


def refuse_resume(how: str) -> NoReturn:
    refuse(
        f"ckpt_path: the checkpoint was trained {how}. Resume with what it had, or start afresh "
        "with ckpt_path=null and another checkpoint_dir."
    )


def local_path(key: str, value: object) -> str:
    if type(value) not in (str, int) or "://" in str(value):
        refuse(f"{key} must be a path on this host, quoted as in \"{key}='...'\"; got {value}.")
    return to_absolute_path(os.path.expanduser(str(value)))


def read_text(path: str | None, context: int) -> str:
    if path is None:
        # Topics overlap, and a repeated paragraph would leak into the validation text.
        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    else:
        path = local_path("data.path", path)
        try:
            text = Path(path).read_text(encoding="utf-8-sig")
        except OSError as error:
            refuse(f"data.path: cannot read {path}: {error.strerror}.")
        except UnicodeDecodeError as error:
            refuse(f"data.path: {path} is not UTF-8 text ({error}). Save it as UTF-8.")
        if "\0" in text:
            refuse(f"data.path: {path} has NUL bytes, as UTF-16 text has. Save it as UTF-8.")
    if len(text) < (needed := HELD_OUT * (context + 1)):
        refuse(
            f"data.path: {path or 'the manual'} has {len(text)} characters, and "
            f"model.context={context} needs at least {needed}."
        )
    return text


def loaders(
    tokens: Tensor, *, context: int, batch_size: int, batches: float
) -> tuple[DataLoader, DataLoader]:
    """Windows of `context` inputs and one more target. Lightning deals them out to the ranks."""
    split = len(tokens) - len(tokens) // HELD_OUT
    training = tokens[:split].unfold(0, context + 1, 1)
    validation = tokens[split:].unfold(0, context + 1, context)
    # Just enough random windows for the run, which is then one epoch for a text of any length.
    drawn = Subset(training, torch.randint(len(training), (round(batches * batch_size),)).tolist())
    return DataLoader(drawn, batch_size, shuffle=True), DataLoader(validation, batch_size)


class Windows(lightning.LightningDataModule):
    """A resumed run draws the windows that the first did, whatever its number of ranks."""

    def __init__(self, tokens: Tensor, *, context: int, batch_size: int) -> None:
        super().__init__()
        self.tokens, self.context, self.batch_size = tokens, context, batch_size
        self.draw: dict[str, Any] = {"random_state": torch.get_rng_state()}
        self.checksum = zlib.crc32(tokens.numpy())

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer.strategy.broadcast(self.checksum) != self.checksum:
            refuse(f"data.path: rank {trainer.global_rank} has read another text than rank 0.")
        batches = trainer.max_steps * trainer.accumulate_grad_batches * trainer.world_size
        self.draw["count"] = batches * self.batch_size

    def state_dict(self) -> dict[str, Any]:
        return self.draw | {"checksum": self.checksum}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.check_text(state_dict)
        self.draw = state_dict

    def check_text(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("checksum", self.checksum) != self.checksum:
            refuse_resume("on another text than this data.path")

    def train_dataloader(self) -> DataLoader:
        return self.loaders()[0]

    def val_dataloader(self) -> DataLoader:
        return self.loaders()[1]

    def loaders(self) -> tuple[DataLoader, DataLoader]:
        size, count = self.batch_size, self.draw["count"]
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.draw["random_state"])
            return loaders(self.tokens, context=self.context, batch_size=size, batches=count / size)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        # Each is (batch, head, position, channel).
        query, key, value = (
            self.attention_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(lightning.LightningModule):
    def __init__(
        self, alphabet: str, context: int, width: int, heads: int, layers: int, learning_rate: float
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"model.width={width} must be a multiple of model.heads={heads}")
        self.save_hyperparameters()
        self.characters = nn.Embedding(len(alphabet), width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(alphabet)))
        # At torch's scale of 1, a short run would barely move the embeddings.
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Its weights may well fit, and mean something else."""
        for name, saved in checkpoint["hyper_parameters"].items():
            if name == "alphabet":
                self.check_alphabet(saved)
            elif saved != (own := self.hparams[name]):
                refuse_resume(f"with model.{name}={saved}, not {own}")

    def check_alphabet(self, saved: str) -> None:
        if saved != (own := self.hparams.alphabet):
            odd = "".join(sorted(set(saved) ^ set(own))[:20])
            refuse_resume(f"on another text than this data.path: only one of them has {odd!r}")

    def encode(self, text: str) -> Tensor:
        index = {character: i for i, character in enumerate(self.hparams.alphabet)}
        return torch.tensor([index[character] for character in text])

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.characters(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.blocks(x))

    def loss(self, windows: Tensor) -> Tensor:
        logits = self(windows[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def training_step(self, windows: Tensor) -> Tensor:
        loss = self.loss(windows)
        self.log("train_loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, windows: Tensor) -> None:
        self.log("val_loss", self.loss(windows), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(
            self.parameters(), self.hparams.learning_rate, betas=(0.9, 0.99), fused=True
        )
        steps = self.trainer.max_steps
        # Warm up while Adam's estimates are poor, then fall to zero to settle the noise.
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / (0.05 * steps), 1, 2 * (1 - step / steps))
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    @torch.no_grad()
    def generate(self, prompt: str, length: int, temperature: float) -> str:
        tokens = self.encode(prompt)
        for _ in range(length):
            logits = self(tokens[None, -self.hparams.context :])[0, -1]
            if temperature < GREEDY_BELOW:
                token = logits.argmax(0, keepdim=True)
            else:
                token = torch.multinomial((logits / temperature).softmax(0), 1)
            tokens = torch.cat([tokens, token])
        return "".join(self.hparams.alphabet[token] for token in tokens)


def check_sampling(sample: DictConfig) -> None:
    """Before training, though they are used only after it."""
    if set(sample) != {"length", "temperature"}:
        refuse(f"sample takes length and temperature; got {', '.join(sample)}.")
    if type(sample.length) is not int or sample.length < 0:
        refuse(f"sample.length must be a whole number, 0 or more; got {sample.length!r}.")
    if type(sample.temperature) not in (int, float) or not sample.temperature >= 0:
        refuse(f"sample.temperature must be a number, 0 or more; got {sample.temperature!r}.")


def plot_losses(metrics: Path, alphabet: str, path: Path) -> None:
    # A resumed run logs only its own steps, and there may have been none left.
    rows = list(csv.DictReader(metrics.read_text().splitlines())) if metrics.exists() else []
    figure = Figure(figsize=(7, 4), layout="constrained")
    chart = figure.subplots()
    for name, style in [("train_loss", "-"), ("val_loss", "o-")]:
        logged = [row for row in rows if row.get(name)]
        steps = [int(row["step"]) + 1 for row in logged]
        chart.plot(steps, [float(row[name]) for row in logged], style, label=name, linewidth=1)
    chart.axhline(math.log(len(alphabet)), color="grey", linestyle="--", label="uniform guess")
    chart.set(xlabel="step", ylabel="cross-entropy (nats a character)", title="GPT")
    chart.grid(alpha=0.3)
    chart.legend()
    figure.savefig(path, dpi=130)


class LastValidation(lightning.Callback):
    step: int | None = None

    def on_validation_end(self, trainer: lightning.Trainer, _: object) -> None:
        self.step = trainer.global_step


class SameText(lightning.Callback):
    """To `ckpt_path=last` another text makes another job, which would start again from step 0."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_fit_start(self, trainer: lightning.Trainer, model: GPT) -> None:
        if trainer.ckpt_path:  # it was checked as it loaded
            return
        for path in sorted(self.folder.glob("*.ckpt")):
            try:
                saved = torch.load(path, "cpu", weights_only=True, mmap=True)
                alphabet, windows = saved["hyper_parameters"]["alphabet"], saved["Windows"]
            except Exception:  # damaged, or not this recipe's
                continue
            model.check_alphabet(alphabet)
            trainer.datamodule.check_text(windows)


def checkpoints(config: DictConfig, *, ring: bool) -> list[lightning.Callback]:
    if config.checkpoint_dir is None:
        return []
    if type(every := config.checkpoint_every) is not int or every < 1:
        refuse(f"checkpoint_every must be a whole number of steps, 1 or more; got {every!r}.")
    # A sweep's job must not resume from the one before it.
    job = HydraConfig.get().job.get("num", "")
    folder = Path(local_path("checkpoint_dir", config.checkpoint_dir), str(job))
    periodic = ModelCheckpoint(
        folder,
        every_n_train_steps=every,
        save_top_k=0,
        save_last=True,
        enable_version_counter=False,
    )
    savers = [periodic, EmergencyCheckpoint(folder)] if ring else [periodic]
    return [*savers, SameText(folder)] if config.ckpt_path == "last" else savers


def resume_from(config: DictConfig, trainer: lightning.Trainer) -> str | None:
    savers = ModelCheckpoint, EmergencyCheckpoint
    # With min_ranks, the fit adds an EmergencyCheckpoint by itself.
    saves = getattr(config.strategy, "min_ranks", None) is not None
    saves |= any(isinstance(callback, savers) for callback in trainer.callbacks)
    if config.ckpt_path == "last" and not saves:
        refuse("ckpt_path=last needs a checkpoint_dir to look in.")
    if config.ckpt_path in (None, "last"):
        return config.ckpt_path
    return local_path("ckpt_path", config.ckpt_path)


@hydra.main(config_path=".", config_name="config", **hydra_arguments())
def main(config: DictConfig) -> float:
    """Returns the last validation loss, for a sweeper."""
    # The windows are in memory, so loader workers would only take cores from the ranks.
    warnings.filterwarnings("ignore", ".*does not have many workers")
    # Lightning's own use of a deprecated torch class, which no caller can change.
    warnings.filterwarnings("ignore", ".*LeafSpec.*is deprecated")
    # A resumed run is meant to find its checkpoints there.
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
    check_sampling(config.sample)
    # Every rank runs this script. The same seed gives them the same windows to share out.
    lightning.seed_everything(config.seed, verbose=False)
    text = read_text(config.data.path, config.model.context)
    model = GPT("".join(sorted(set(text))), **config.model)
    trainer = instantiate(config.trainer, _convert_="all")
    validated = LastValidation()
    trainer.callbacks += (
        validated,
        *checkpoints(config, ring=isinstance(trainer.strategy, RingStrategy)),
    )
    data = Windows(
        model.encode(text), context=config.model.context, batch_size=config.data.batch_size
    )

    trainer.fit(model, data, ckpt_path=resume_from(config, trainer))

    output = Path(HydraConfig.get().runtime.output_dir)
    trainer.save_checkpoint(output / "gpt.ckpt", weights_only=False)
    if validated.step != trainer.global_step and trainer.enable_validation:
        trainer.validate(model, data, verbose=False)  # max_steps fell between two validations
    if trainer.is_global_zero:
        metrics = Path(getattr(trainer.logger, "log_dir", None) or output, "metrics.csv")
        plot_losses(metrics, model.hparams.alphabet, output / "loss.png")
        sample = model.generate(text[:32], **config.sample)
        (output / "sample.txt").write_text(sample, encoding="utf-8")
        print(f"\n{sample}\n")
        print(f"Checkpoint: {output / 'gpt.ckpt'}")
        print(f"Loss plot:  {output / 'loss.png'}")
        print(f"Sample:     {output / 'sample.txt'}")
    return float(trainer.callback_metrics.get("val_loss", math.nan))


if __name__ == "__main__":
    main()
