"""Runs every operator with the CPU's kernel, on the same memory, under a GPU's rules."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from harness.stand_in.streams import number

aten = torch.ops.aten
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_METADATA = aten.set_, aten.resize_, aten.is_set_to


def on_host(tensor):
    """The same memory as a CPU tensor."""
    storage, cpu = tensor.untyped_storage(), torch.device("cpu")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    host = torch.empty(0, dtype=tensor.dtype, device=cpu)
    host.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def launch(streams, name, reads, writes):
    """On the current stream, which it returns."""
    reads, writes = ([x for x in tensors if not x.is_cpu] for tensors in (reads, writes))
    stream = number(torch.accelerator.current_stream([*writes, *reads][0].device))
    streams.launch(name, stream, *([x.untyped_storage() for x in xs] for xs in (reads, writes)))
    return stream


def run(streams, op, *args, **kwargs):
    if op.is_view or op.overloadpacket in _METADATA:
        return op.redispatch(_CPU, *args, **kwargs)
    if op is aten.record_stream.default:
        return None
    if op is aten._copy_from.default:
        return _copy(streams, *args, **kwargs)

    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    tensors = _tensors(given)
    written = _tensors([given.get(each.name) for each in op._schema.arguments if each.is_write])
    device = _one_device(op, tensors, written)
    # An empty `out` takes its size from the kernel.
    hosts = {id(x): on_host(x) if x.numel() else torch.empty_like(x, device="cpu") for x in tensors}

    def to_host(value):
        return "cpu" if isinstance(value, torch.device) else hosts.get(id(value), value)

    def to_device(value):
        if not isinstance(value, Tensor):
            return value
        own = next((x for x in written if hosts[id(x)] is value), None)
        if own is None:
            own = torch.empty_like(value, device=device)
            written.append(own)
            hosts[id(own)] = None
        elif own.numel():
            return own
        on_host(own.resize_(value.shape)).copy_(value)
        return own

    result = tree_map(to_device, op(*tree_map(to_host, args), **tree_map(to_host, kwargs)))
    stream = launch(streams, str(op), tensors, written)
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
        streams.wait(streams.record(stream))
    return result


def _copy(streams, source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    stream = launch(streams, "a copy", [source], [target])
    for host in (x for x in (source, target) if x.is_cpu):
        # CUDA returns early from a copy to pageable memory only once it is done.
        blocking = not non_blocking or (host is target and not host.is_pinned())
        streams.transfers.append((stream, host.is_pinned(), blocking, host.nbytes))
        if blocking:
            streams.wait(streams.record(stream))
    return target


def _one_device(op, tensors, written):
    """A CPU tensor may be a scalar that is only read, or an index."""
    devices = {x.device for x in tensors if x.dim() or not x.is_cpu} | {x.device for x in written}
    if "index" in op.name():
        devices -= {torch.device("cpu")}
    if len(devices) > 1:
        raise RuntimeError(f"{op} got tensors on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop()


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
