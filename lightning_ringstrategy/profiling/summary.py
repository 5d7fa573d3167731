"""The text at the end of a run: where the time went, and what to change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
from typing_extensions import Self

from lightning_ringstrategy.backend.bootstrap.topology import counted
from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.profiling.figures import MILLISECOND, Laggard, Tally

# A wait is worth a remark from this share of the step, if it also lasts a millisecond.
_NOTABLE = 0.15
# Below this a call's time is mostly latency, and compression would not shorten it.
_SMALL_BYTES = 16 * 1024
_MANY_BUCKETS = 10
_MOST_NAMED = 4

_FEWER_STEPS = "a larger batch or accumulate_grad_batches"


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What decides which advice can help."""

    hosts: Sequence[str]  # by rank
    crosses_network: bool
    tcp_within_host: bool
    compression: str | None
    local_sgd: bool
    sharded: bool = False
    batch_shares: object = None
    dtype: torch.dtype  # of the largest parameter

    @classmethod
    def of(
        cls,
        trainer: pl.Trainer,
        exchange: Exchange,
        settings: TrainingSettings,
        hosts: Sequence[str],
    ) -> Self:
        group = exchange.group
        forced = isinstance(group, RingGroup) and group.settings.transport == "tcp"
        parameters = trainer.lightning_module.parameters()
        largest = max(parameters, key=torch.Tensor.numel, default=torch.empty(0))
        return cls(
            hosts=hosts,
            crosses_network=exchange.crosses_network,
            tcp_within_host=forced and len(set(hosts)) < len(hosts),
            compression=settings.compression,
            local_sgd=settings.aggregation.average_every is not None,
            sharded=settings.shard_optimizer,
            batch_shares=settings.batch_shares,
            dtype=largest.dtype.to_real(),
        )


def summarize(tally: Tally, setting: Setting) -> str:
    steps, ranks = tally.steps, len(setting.hosts)
    lines = [
        f"Ring statistics: {counted(steps, 'step')} on {counted(ranks, 'rank')}, "
        f"{_ms(tally.time / steps)} a step"
    ]
    if ranks == 1:
        return f"{lines[0]}. One rank does not communicate."
    lines.append(
        f"  exposed   {_ms(tally.exposed / steps)} a step ({tally.exposed / tally.time:.0%}), "
        f"{_ms(tally.transfer_exposed / steps)} of it for buckets in transit"
    )
    if tally.buckets:
        lines.append(f"  payload   {_megabytes(tally.payload / steps)} a step")
    if tally.transfer:
        lines[-1] += f" at {tally.megabytes_a_second:,.1f} MB/s, {tally.overlap:.0%} overlapped"
    if any(tally.sent):
        lines.append(f"  wire      {_megabytes(max(tally.sent) / steps)} a step, busiest rank")
    advice = list(_advice(tally, setting)) or ["communication does not limit this run."]
    return "\n".join([*lines, *(f"  -> {line}" for line in advice)])


def _advice(tally: Tally, setting: Setting) -> Iterator[str]:
    def notable(wait: float) -> bool:
        return wait > max(_NOTABLE * tally.time, MILLISECOND * tally.steps)

    laggards = tally.laggards()
    for laggard in laggards[:_MOST_NAMED]:
        yield _about(laggard, setting)
    if len(laggards) > _MOST_NAMED:
        yield f"also slow: {counted(len(laggards) - _MOST_NAMED, 'more rank')}."

    if tally.buckets and notable(tally.transfer_exposed):
        yield _about_transfer(tally, setting)
        if setting.tcp_within_host:
            yield "ranks of one host talk over TCP: transport='auto' gives them shared memory."
    if tally.buckets > _MANY_BUCKETS * tally.steps and tally.payload < _SMALL_BYTES * tally.buckets:
        yield f"a step sends {tally.buckets / tally.steps:.0f} small buckets: raise bucket_cap_mb."

    rest = tally.exposed - tally.transfer_exposed
    if not laggards and notable(rest):
        calls = "other calls" + ", shard_optimizer's among them" * setting.sharded
        yield (
            f"{rest / tally.time:.0%} of a step goes to {calls}, and to waits in which no rank "
            "is always last: even out the batches, give each rank a core, or make fewer "
            "collective calls. trace_path shows which it is."
        )


def _about(laggard: Laggard, setting: Setting) -> str:
    if 2 * laggard.loading_lag > laggard.lag:
        remedy = "It is late before training_step: look at its data loader, or batch_shares."
    elif setting.batch_shares == "auto":
        remedy = "batch_shares='auto' has not evened that out: see what else runs there."
    elif setting.batch_shares:
        remedy = "Lower its number in batch_shares, or use batch_shares='auto'."
    else:
        remedy = "Give it fewer rows with batch_shares='auto', or see what else runs there."
    return (
        f"rank {laggard.rank} is {laggard.slowdown:.0%} slower than the others, which wait "
        f"{_ms(laggard.lag)} a step for it (on {setting.hosts[laggard.rank]}). {remedy}"
    )


def _about_transfer(tally: Tally, setting: Setting) -> str:
    fewer = "a larger average_every" if setting.local_sgd else _FEWER_STEPS
    if not setting.crosses_network:
        share = tally.transfer_exposed / tally.time
        return f"averaging takes {share:.0%} of a step: try {fewer}."
    verdict = "the network limits this run"
    if tally.payload < _SMALL_BYTES * tally.steps and not setting.local_sgd:
        return f"{verdict}, by its latency: try {fewer}."
    fewer = fewer if setting.local_sgd else f"{fewer}, loss_aggregation='local_sgd'"
    # float64 is never compressed, and only integers shrink 16-bit gradients.
    if setting.dtype == torch.float64 or setting.compression == "int4":
        return f"{verdict}: try {fewer}, or more cables in `interfaces`."
    if setting.compression is not None:
        return f"{verdict}, even at {setting.compression}: try 'int4', {fewer}."
    return f"{verdict}: try compression='int4', {fewer}."


def _ms(nanoseconds: float) -> str:
    return f"{nanoseconds / MILLISECOND:,.2f} ms"


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.2f} MB" if count >= 1e5 else f"{count / 1e3:.2f} kB"
