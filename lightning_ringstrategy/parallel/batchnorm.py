"""Synchronised batch norm that also runs on the CPU, where torch's own refuses to."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_ringstrategy.parallel.exchange import float64_device
from lightning_ringstrategy.parallel.functional import all_sum


class SyncBatchNorm(nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        dims = [0, *range(2, input.dim())]
        channel = [1, -1] + [1] * (input.dim() - 2)

        # The count travels with the sums, in float64 so that it stays exact.
        sums = values.sum(dims).to(float64_device(input.device)).double()
        own_count = sums.new_tensor([input.numel() // input.size(1)])
        totals = all_sum(torch.cat([sums, own_count]), self.process_group)
        count = int(totals[-1].detach())
        if count == 1:
            raise ValueError("batch norm needs more than 1 value per channel over all ranks")
        mean = (totals[:-1] / max(count, 1)).to(values.dtype).to(values.device)
        centred = values - mean.view(channel)
        variance = all_sum(centred.square().sum(dims), self.process_group) / max(count, 1)
        if self.track_running_stats and count > 0:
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
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, latest in (self.running_mean, mean), (self.running_var, variance):
            assert running is not None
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
