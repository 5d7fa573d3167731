"""A GPU for machines that have none, on torch's PrivateUse1 key.

Its tensors refuse to mix with the CPU's, and autograd runs on its threads and streams. It reports
races between streams, and counts the host's waits. `install` lasts for the rest of the process.
"""

import ctypes
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry

from harness.stand_in import build, kernels, nccl
from harness.stand_in.streams import DEVICES, Streams
from lightning_ringstrategy.backend.device import runtime

NAME = "standin"

_kept = []  # torch has only their addresses


class StandInAccelerator(Accelerator):
    def setup_device(self, device):
        torch.accelerator.set_device_index(device.index)

    def teardown(self):
        pass

    @staticmethod
    def parse_devices(devices):
        return list(range(devices)) if isinstance(devices, int) else devices

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, index) for index in devices]

    @staticmethod
    def auto_device_count():
        return DEVICES

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def name():
        return NAME


def install(*, float64=True):
    """The ring stages its tensors with the code for CUDA. Returns what the device has seen."""
    streams = Streams(float64)

    @ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.c_long, ctypes.c_long)
    def callback(name, first, second):
        return getattr(streams, name.decode())(first, second) or 0

    ctypes.CDLL(build.library()).install(callback)
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _like_torch_cuda())
    library = torch.library.Library("_", "IMPL")
    library.fallback(partial(kernels.run, streams), "PrivateUse1")
    library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _kept.extend([callback, library])

    runtime.KINDS[NAME] = runtime.Cuda
    AcceleratorRegistry.register(NAME, StandInAccelerator)
    dist.Backend.register_backend(nccl.NAME, partial(nccl.LikeNccl, streams), devices=[NAME])
    return streams


def _like_torch_cuda():
    """Random numbers come from the CPU's generator."""
    return SimpleNamespace(
        Stream=torch.Stream,
        current_stream=torch.accelerator.current_stream,
        set_stream=torch.accelerator.set_stream,
        synchronize=torch.accelerator.synchronize,
        current_device=torch.accelerator.current_device_index,
        device_count=lambda: DEVICES,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device: torch.zeros(1, dtype=torch.uint8),
        set_rng_state=lambda state, device: None,
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
