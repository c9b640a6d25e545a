"""A second device, "sim", that computes on the CPU and is as strict as CUDA. Import it before any backward pass.

    import simulated_device as sim
    with sim.recording() as seen:
        result = tcav(model.to(sim.DEVICE), loader, concepts)    # Or: Trainer(**sim.trainer_arguments())
    print(seen.ops.total(), seen.syncs, seen.peak)

Mixing devices, `.numpy()` and CPU generators raise. `set_float32_matmul_precision("high")` rounds as TF32 does.
With `sim.state.float64 = False` it refuses doubles, as MPS does. Not simulated: `device.type == "cuda"`
branches, autocast, torch.compile, lazy modules, and `cpu_tensor.data = device_tensor`.
"""

import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten, CPU = torch.ops.aten, torch.device("cpu")
state = SimpleNamespace(
    ops=Counter(), syncs=Counter(), live={}, held=0, peak=0, float64=True, rng=torch.get_rng_state()
)
_COPIES = {aten._to_copy, aten.copy_, aten._copy_from}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.allclose, aten._unique2, aten.masked_select}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}


class _Backend(backend_registration._DummyBackendModule):
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    get_rng_state = staticmethod(lambda device=None: state.rng.clone())
    set_rng_state = staticmethod(lambda new, device=None: setattr(state, "rng", new.clone()))


class _Generator(torch.Generator):  # A backend written in Python cannot have generators of its own.
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


backend_registration._setup_privateuseone_for_python_backend("sim", _Backend())
torch.Generator, DEVICE = _Generator, torch.device("sim", 0)
torch.autograd.set_multithreading_enabled(False)


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64 and not state.float64:
            raise TypeError("Cannot convert a sim Tensor to float64")
        self = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        _hosts[self.untyped_storage()._cdata] = storage = host.untyped_storage()  # Survives `tensor.data = other`.
        weakref.finalize(self.untyped_storage(), _hosts.pop, self.untyped_storage()._cdata, None)
        if (key := storage._cdata) not in state.live:
            state.live[key] = storage.nbytes()
            state.held += storage.nbytes()
            state.peak = max(state.peak, state.held)
            weakref.finalize(storage, lambda: setattr(state, "held", state.held - state.live.pop(key)))
        return self

    def host(self):
        storage = _hosts[self.untyped_storage()._cdata]
        return torch.empty(0, dtype=self.dtype, device=CPU).set_(
            storage, self.storage_offset(), self.shape, self.stride()
        )

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol):  # Checkpoints load as with map_location="cpu".
        return self.host().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **(kwargs or {}))


def _run(op, *args, **kwargs):
    kind, tensors = op.overloadpacket, [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    indices = [t for t in args[1] if t is not None] if kind in _INDEXING else []
    strays = [
        t for t in tensors if not isinstance(t, SimTensor) and (t.ndim or (op._schema.is_mutable and t is args[0]))
    ]
    if kind not in _COPIES and any(all(t is not index for index in indices) for t in strays):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and cpu in {op}")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
    leaving = torch.device(kwargs.get("device") or DEVICE).type == "cpu"
    blocking = not (kwargs.get("non_blocking") or (kind in _COPIES and args[2:] == (True,)))
    crossing = leaving or any(not isinstance(t, SimTensor) for t in (tensors if kind in _COPIES else strays))
    if kind in _WAITING or (crossing and tensors and blocking) or any(t.dtype == torch.bool for t in indices):
        frame = sys._getframe(1)
        while frame.f_back and ("site-packages" in frame.f_code.co_filename or frame.f_code.co_filename == __file__):
            frame = frame.f_back
        state.syncs[f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"] += 1
    state.ops[kind.__name__] += not (op.is_view or "empty" in kind.__name__)
    unwrap = lambda v: v.host() if isinstance(v, SimTensor) else CPU if isinstance(v, torch.device) else v  # noqa: E731
    plain, named = tree_map(unwrap, (args, kwargs))
    if kind in _PRODUCTS and plain[-1].dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest":
        plain = (*plain[:-2], *(((t.view(torch.int32) + 4096) & -8192).view(torch.float32) for t in plain[-2:]))
    if kind is aten._copy_from:
        plain[1].copy_(plain[0])
        return args[1]
    result = op(*plain, **named)
    if (
        op._schema.is_mutable
        and (written := kwargs.get("out", args[0] if kind.__name__.endswith("_") else None)) is not None
    ):
        if torch.Tag.inplace_view in op.tags:
            with torch._C._DisableTorchDispatch():
                aten.as_strided_.default.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.Meta),
                    written,
                    result.shape,
                    result.stride(),
                    result.storage_offset(),
                )
        return written
    with torch.inference_mode(args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()):
        return result if leaving else tree_map_only(torch.Tensor, SimTensor, result)


_hosts, _aten = {}, torch.library.Library("aten", "IMPL")
for _op in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten._copy_from.default,
    aten.arange.start_step,
    aten.arange.start,
    aten.arange.default,
    aten.eye.default,
):
    _aten.impl(_op, lambda *args, _op=_op, **kwargs: _run(_op, *args, **kwargs), "PrivateUse1")


def _lstm_cell(x, h, cell, x_bias=None, h_bias=None):  # Off the CPU, RNNs call fused cells that the CPU lacks.
    i, f, g, o = (x + h + (0 if x_bias is None else x_bias + h_bias)).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, x


def _gru_cell(x, h, hidden, x_bias=None, h_bias=None):
    x, h = (t.chunk(3, 1) for t in ((x, h) if x_bias is None else (x + x_bias, h + h_bias)))
    return (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh().lerp(hidden, (x[1] + h[1]).sigmoid()), hidden


def _pack(x, lengths, batch_first):
    data, sizes = aten._pack_padded_sequence(x.cpu(), torch.tensor(lengths.numpy()), batch_first)
    return data.to(DEVICE), sizes


for _name, _kernel in (
    ("_thnn_fused_lstm_cell", _lstm_cell),
    ("_thnn_fused_gru_cell", _gru_cell),
    ("_pack_padded_sequence", _pack),
):
    _aten.impl(_name, _kernel, "AutogradPrivateUse1")


@contextmanager
def recording():
    """Kernel launches by name, waits for the device by source line, and the peak of bytes newly held on it."""
    seen, ops, syncs, held = SimpleNamespace(), state.ops.copy(), state.syncs.copy(), state.held
    state.peak = held
    yield seen
    seen.ops, seen.syncs, seen.peak = state.ops - ops, state.syncs - syncs, state.peak - held


def trainer_arguments():
    from pytorch_lightning import accelerators, strategies

    accelerator = type("Sim", (accelerators.CPUAccelerator,), {"setup_device": lambda self, device: None})()
    return {"accelerator": accelerator, "strategy": strategies.SingleDeviceStrategy(DEVICE)}
