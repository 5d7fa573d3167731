"""A backend with NCCL's habits: device tensors only, its own stream, and no wait on the host."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from harness.stand_in.kernels import launch, on_host

NAME = "like_nccl"


class LikeNccl(dist.ProcessGroup):
    """Gloo moves the bytes."""

    def __init__(self, streams, store, rank, size, timeout):
        super().__init__(rank, size)
        self._streams = streams
        self._device = torch.device(torch.accelerator.current_accelerator().type, 0)
        self._stream = torch.Stream(self._device)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._register_backend(self._device, self.BackendType.CUSTOM, self._gloo)

    def getBackendName(self):
        return NAME

    def allreduce(self, tensors, opts):
        return self._call(opts, tensors, tensors, lambda x: self._gloo.allreduce([x], opts))

    def broadcast(self, tensors, opts):
        return self._call(opts, [], tensors, lambda x: self._gloo.broadcast([x], opts))

    def all_gather_single(self, output, input, opts):
        def gather(own, whole):
            return self._gloo.allgather([list(whole.view(-1, *own.shape))], [own])

        return self._call(opts, [input], [output], gather)

    _allgather_base = all_gather_single

    def gather(self, outputs, inputs, opts):
        def gather(own, *parts):
            return self._gloo.gather([list(parts)] if parts else [], [own], opts)

        return self._call(opts, inputs, outputs[0] if outputs else [], gather)

    def barrier(self, opts=None):
        self._gloo.barrier().wait()
        torch.accelerator.current_stream().synchronize()

    def _call(self, opts, reads, writes, carry):
        tensors = list({id(x): x for x in (*reads, *writes)}.values())
        if any(x.is_cpu for x in tensors):
            raise RuntimeError("No backend type associated with device type cpu")
        carried = carry(*map(on_host, tensors)).get_future()
        if not opts.asyncOp:  # it runs on the caller's stream, and gives nothing to wait for
            carried.wait()
            launch(self._streams, "a collective", reads, writes)
            return None
        self._stream.wait_stream(torch.accelerator.current_stream())
        future = torch.futures.Future(devices=[self._device])

        def finish(_):
            before = torch.accelerator.current_stream()
            torch.accelerator.set_stream(self._stream)  # `with` is not safe on Gloo's two threads
            launch(self._streams, "a collective", reads, writes)
            future.set_result(writes)
            torch.accelerator.set_stream(before)

        carried.add_done_callback(finish)
        return _create_work_from_future(future)
