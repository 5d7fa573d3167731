"""Synchronised batch norm that also runs on the CPU, where torch's own refuses to."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_ringstrategy.parallel.functional import all_sum


class SyncBatchNorm(nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        dims = [0, *range(2, input.dim())]
        channel = [1, -1] + [1] * (input.dim() - 2)

        # The count travels with the sums, and stays on their device: a read would wait for that.
        own_count, sums = input.numel() // input.size(1), values.sum(dims)
        totals = all_sum(torch.cat([sums, sums.new_full([1], own_count)]), self.process_group)
        count = totals[-1].detach()
        at_least = own_count if own_count > 1 else int(count)
        if at_least == 1:
            raise ValueError("batch norm needs more than 1 value per channel over all ranks")
        count = count.clamp(min=1)
        mean = totals[:-1] / count
        centred = values - mean.view(channel)
        variance = all_sum(centred.square().sum(dims), self.process_group) / count
        if self.track_running_stats and at_least > 0:
            self._track(mean.detach(), variance.detach() * count / (count - 1))

        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        output: Tensor = centred * scale.view(channel)
        if self.bias is not None:
            output = output + self.bias.view(channel)
        return output.to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        for running, latest in (self.running_mean, mean), (self.running_var, variance):
            assert running is not None
            if (momentum := self.momentum) is None:
                share = 1 / self.num_batches_tracked.to(latest.dtype)
                running.lerp_(latest.to(running.dtype), share.to(running.dtype))
            else:
                running.lerp_(latest.to(running.dtype), momentum)


@contextmanager
def portable_sync_batchnorm(module: nn.Module) -> Iterator[None]:
    """Swaps the class of each SyncBatchNorm layer, so that it stays the same object."""
    layers = [layer for layer in module.modules() if type(layer) is nn.SyncBatchNorm]
    for layer in layers:
        layer.__class__ = SyncBatchNorm
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.SyncBatchNorm
