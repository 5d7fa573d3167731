"""The training benchmark's rows: what is trained, by which arms, and against which targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.train import models
from benchmarks.train.arms import STOCK_DDP
from benchmarks.train.report import FASTER_DDP, Target, comparison, growth, memory_over_time

GROWTH_TURNS = 10  # a step of the larger model takes seconds
_GROWING = ("alone", "ring", "ring-sharded")


@dataclass(frozen=True, kw_only=True)
class Work:
    title: str
    models: Sequence[models.Model]
    tiny: Sequence[models.Model]
    arms: Sequence[str]
    report: Callable[..., str]  # takes the steps of each model
    turns: int = 50


def _against_ddp(title: str, model: models.Model, tiny: models.Model, most: float) -> Work:
    report = partial(comparison, targets=[Target("ring", FASTER_DDP, most)])
    return Work(title=title, models=[model], tiny=[tiny], arms=["ring", *STOCK_DDP], report=report)


def _profiled(title: str, model: models.Model, tiny: models.Model, turns: int) -> Work:
    targets = [
        # Off, no hook is installed, so this row shows little but the noise.
        Target("ring", "ring-unprofiled"),
        *(Target(name, "ring", 1.03) for name in ("ring-stats", "ring-traced", "ring-both")),
    ]
    return Work(
        title=f"log_stats at every step, and trace_path: {title}",
        models=[model],
        tiny=[tiny],
        arms=["ring-unprofiled", "ring", "ring-stats", "ring-traced", "ring-both"],
        report=partial(comparison, targets=targets),
        turns=turns,
    )


def _wider(title: str, widths: Sequence[int], arms: Sequence[str]) -> Work:
    return Work(
        title=title,
        models=[models.transformer(width) for width in widths],
        tiny=[models.transformer(width, context=8) for width in (8, 32)],
        arms=arms,
        report=growth,
        turns=GROWTH_TURNS,
    )


_TRANSFORMER_TARGETS = [
    Target("ring", "alone", 1.08),
    Target("ring", FASTER_DDP, 0.87),
    Target("ring-sharded", "alone", 0.98),
    Target("ring", "alone", 48, memory=True),
    Target("ring-sharded", "alone", -50, memory=True),
    Target("ring-sharded", FASTER_DDP),
    # How much of the lead the allocator's setting gives.
    Target("ring-no-keep", FASTER_DDP),
    Target("ddp-keep", "ddp"),
    Target("ddp-view-keep", "ddp-view"),
    Target("ring", "ddp-keep"),
    Target("ring", "ddp-view-keep"),
]

WORKS = {
    "transformer": Work(
        title="Transformer, 1 x 128 tokens a rank",
        models=[models.transformer(512)],
        tiny=[models.transformer(8, context=8)],
        arms=[
            *("alone", "ring", "ring-sharded", *STOCK_DDP),
            *("ring-no-keep", "ddp-keep", "ddp-view-keep"),
        ],
        report=partial(comparison, targets=_TRANSFORMER_TARGETS),
        turns=100,  # so that it includes a comparison of the replicas
    ),
    "tensors": _against_ddp(
        "Small tensors", models.small_tensors(1000), models.small_tensors(10), most=0.95
    ),
    "gpt": _against_ddp(
        "The GPT recipe", models.gpt_recipe(), models.gpt_recipe(width=8, layers=1), most=1
    ),
    "distilgpt2": _against_ddp(
        "distilgpt2, 1 x 64 tokens a rank",
        models.distilgpt2(),
        models.distilgpt2(n_layer=1, n_embd=12),
        most=1,
    ),
    "gpu": _against_ddp(
        "Transformer, 1 x 128 tokens a rank, all on one GPU",
        replace(models.transformer(512), shared_device="cuda"),
        replace(models.transformer(8, context=8), shared_device="cuda"),
        most=0.8,
    ),
    "profiling": _profiled(
        "the Transformer", models.transformer(512), models.transformer(8, context=8), turns=50
    ),
    # Short steps show a fixed cost best, and allow enough turns to resolve 1%.
    "profiling-gpt": _profiled(
        "the GPT recipe", models.gpt_recipe(), models.gpt_recipe(width=8, layers=1), turns=150
    ),
    "more-parameters": _wider("Ten times the parameters", (160, 512), _GROWING),
    "more-tensors": Work(
        title="Ten times the tensors",
        models=[models.small_tensors(count) for count in (1000, 10_000)],
        tiny=[models.small_tensors(count) for count in (2, 20)],
        arms=_GROWING,
        report=growth,
        turns=GROWTH_TURNS,
    ),
    # An arm needs about 11 GiB.
    "most-parameters": _wider("Ten times the Transformer's parameters", (512, 1624), ["ring"]),
    "varying-shapes": Work(
        title="A long run, with 1 to 4 rows of 1 to 128 tokens a rank",
        models=[models.varying_shapes(96, context=128)],
        tiny=[models.varying_shapes(8, context=8)],
        arms=["ring", "ring-no-keep"],
        report=memory_over_time,
        turns=1000,
    ),
}
ON_REQUEST = ("most-parameters", "gpu")
