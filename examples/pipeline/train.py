"""Trains a GPT that is split into pipeline stages, each replicated, over the "ring" backend.

python examples/pipeline/train.py                       # two stages, twice: four ranks
python examples/pipeline/train.py stages=1 replicas=1   # one process gives the same curve
python examples/pipeline/train.py schedule._target_=torch.distributed.pipelining.ScheduleGPipe
torchrun --nproc-per-node 4 examples/pipeline/train.py  # or on the ranks of a launcher
"""

import multiprocessing
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import hydra
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage
from torch.multiprocessing import start_processes
from torch.nn import functional

from lightning_ringstrategy import RingOptions
from lightning_ringstrategy.versions import hydra_arguments

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpt.train import Block, read_text, refuse


class Embedding(nn.Module):
    def __init__(self, characters: int, context: int, width: int) -> None:
        super().__init__()
        self.characters = nn.Parameter(0.1 * torch.randn(characters, width))
        self.positions = nn.Parameter(0.1 * torch.randn(context, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.characters) + self.positions


class Stage(PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """No warm-up messages. Only NCCL needs them, and torch 2.9 sends an int64 to a float32."""
        return []


def gpt(characters: int, context: int, width: int, heads: int, layers: int) -> nn.Sequential:
    return nn.Sequential(
        Embedding(characters, context, width),
        *(Block(width, heads) for _ in range(layers)),
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, characters)),
    )


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(rank: int, config: DictConfig, text: str, output: Path, meet_at: str) -> None:
    size, options = config.stages * config.replicas, RingOptions(**config.ring)
    dist.init_process_group("ring", meet_at, rank=rank, world_size=size, pg_options=options)
    # Activations travel along a row of the mesh, and gradients are averaged down a column.
    mesh = init_device_mesh("cpu", (config.replicas, config.stages), mesh_dim_names=("dp", "pp"))
    replicas, pipeline = mesh.get_group("dp"), mesh.get_group("pp")
    replica, index = dist.get_rank(replicas), dist.get_rank(pipeline)

    alphabet = {character: i for i, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([alphabet[character] for character in text])
    windows = tokens.unfold(0, config.model.context + 1, 1)

    # With one seed, every rank draws the same batches and the same model, and keeps its part.
    torch.manual_seed(config.seed)
    batches = torch.randint(len(windows), (config.steps, config.data.batch_size))
    cuts = [1 + config.model.layers * i // config.stages for i in range(1, config.stages)]
    first, end = [0, *cuts, None][index : index + 2]
    layers = gpt(len(alphabet), **config.model)[first:end]

    stage = Stage(layers, index, config.stages, torch.device("cpu"), group=pipeline)
    schedule = instantiate(config.schedule, _partial_=True)(stage, loss_fn=cross_entropy)
    optimizer = instantiate(config.optimizer, _partial_=True)(layers.parameters())
    reports, curve = stage.is_last and replica == 0, ["step,train_loss\n"]

    for step, batch in enumerate(batches, start=1):
        rows, losses = windows[batch.chunk(config.replicas)[replica]], []
        inputs = [rows[:, :-1].contiguous()] if stage.is_first else []
        optimizer.zero_grad()
        schedule.step(*inputs, target=rows[:, 1:] if stage.is_last else None, losses=losses)
        for parameter in layers.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, replicas)
        optimizer.step()

        if stage.is_last:
            dist.all_reduce(
                loss := torch.stack(losses).detach().mean(), dist.ReduceOp.AVG, replicas
            )
            curve.append(f"{step},{loss.item()}\n")
            if reports and (step % 50 == 0 or step in (1, config.steps)):
                print(f"step {step:5}  loss {loss:.4f}", flush=True)

    # A slice of a Sequential keeps its layers' names, so the parts join into the whole model's.
    parts = [{}] * config.stages
    dist.all_gather_object(parts, layers.state_dict(), pipeline)
    if reports:
        torch.save({name: x for part in parts for name, x in part.items()}, output / "model.pt")
        (output / "metrics.csv").write_text("".join(curve))
        print(f"\nLosses:  {output / 'metrics.csv'}\nWeights: {output / 'model.pt'}")
    dist.destroy_process_group()


def train_on_this_host(rank: int, config: DictConfig, *arguments: object) -> None:
    """The ranks share its cores."""
    torch.set_num_threads(max(1, torch.get_num_threads() // (config.stages * config.replicas)))
    train(rank, config, *arguments)


def check(config: DictConfig) -> None:
    microbatches, model = config.schedule.n_microbatches, config.model
    if min(config.stages, config.replicas, microbatches, config.data.batch_size) < 1:
        refuse("stages, replicas, schedule.n_microbatches and data.batch_size must be 1 or more.")
    if config.stages > min(model.layers, microbatches):
        refuse(f"stages={config.stages} needs as many model.layers and schedule.n_microbatches.")
    # The mean of the microbatches' losses is the batch's only if they are of one size.
    if config.data.batch_size % (parts := config.replicas * microbatches):
        refuse(
            f"data.batch_size must be a multiple of replicas x n_microbatches, which is {parts}."
        )
    if model.width % model.heads:
        refuse(f"model.width={model.width} must be a multiple of model.heads={model.heads}.")
    size = config.stages * config.replicas
    if (launched := int(os.environ.get("WORLD_SIZE", size))) != size:
        refuse(f"The launcher started {launched} ranks, but stages x replicas is {size}.")


TARGETS = "torch.optim.*", "torch.distributed.pipelining.*"  # what the config may name


@hydra.main(config_path=".", config_name="config", **hydra_arguments(*TARGETS))
def main(config: DictConfig) -> None:
    check(config)
    text = read_text(config.data.path, config.model.context)
    output = Path(HydraConfig.get().runtime.output_dir)
    if "RANK" in os.environ:
        return train(int(os.environ["RANK"]), config, text, output, "env://")
    # The ranks fork from one server, so that each need not import torch for itself.
    multiprocessing.set_forkserver_preload(["lightning_ringstrategy", PipelineStage.__module__])
    with TemporaryDirectory() as folder:
        arguments = config, text, output, f"file://{folder}/store"
        size = config.stages * config.replicas
        start_processes(train_on_this_host, arguments, size, start_method="forkserver")


if __name__ == "__main__":
    main()
