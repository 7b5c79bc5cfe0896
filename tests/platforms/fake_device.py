"""A fake accelerator named `fake`, backed by CPU memory. Importing this module registers it.

Like a GPU, it rejects operations that mix devices. Like Apple's MPS, it has no float64.
`host_syncs` records each line of mmdeform that synchronizes with the host in a training step.
"""

import traceback
from pathlib import Path

import torch
import torchvision  # noqa: F401  Registers its operators.
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("fake")
torch.autograd.set_multithreading_enabled(False)  # Keeps the caller in backward's stack trace.
DEVICE = torch.device("fake", 0)
COPY_OPERATORS = "copy_", "_to_copy", "_copy_from"
INDEX_OPERATORS = "index", "index_put", "index_put_", "_index_put_impl_"
SYNC_OPERATORS = "_local_scalar_dense", "nonzero", "masked_select", "bincount", "_unique2", "equal"
PACKAGE_DIRECTORY = Path(__file__).parents[2] / "mmdeform"
OFFSET_LOGGING_FILES = "offsets.py", "offset_recorder.py", "offset_statistics.py"
host_syncs = set()


class FakeDeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("the fake device has no float64")
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset())
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.cpu_tensor = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.namespace == "mmdeform":  # Dispatches the operator's implementation too.
            key = torch.DispatchKey.CompositeExplicitAutograd
            return operator._op_dk(key, *args, **kwargs or {})
        return run_operator(operator, *args, **kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"FakeDeviceTensor({self.cpu_tensor})"


def record_host_sync(name):
    stack = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
    callers = [frame for frame in stack if "torch" not in Path(frame.filename).parts]
    is_training_step = any(f.name == "run_iter" and "train" in f.line for f in stack)
    directories = [Path(frame.filename).parent for frame in callers]
    # Offset statistics are copied to the host, but only in the steps that log them.
    is_logging_offsets = any(Path(frame.filename).name in OFFSET_LOGGING_FILES for frame in callers)
    if (
        is_training_step
        and not is_logging_offsets
        and directories[-1].is_relative_to(PACKAGE_DIRECTORY)
    ):
        host_syncs.add(f"{callers[-1].filename}:{callers[-1].lineno} {name}")


def run_operator(operator, *args, **kwargs):
    name, leaves = operator.overloadpacket.__name__, tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    host_tensors = [
        tensor for tensor in tensors if not isinstance(tensor, FakeDeviceTensor) and tensor.dim()
    ]
    indices = tree_leaves(args[1]) if name in INDEX_OPERATORS else []
    if name not in COPY_OPERATORS and any(
        all(t is not index for index in indices) for t in host_tensors
    ):
        raise RuntimeError(f"{operator} got tensors on both {DEVICE} and the CPU")
    to_host = torch.device(kwargs.get("device") or DEVICE).type == "cpu"
    has_boolean_index = any(index is not None and index.dtype == torch.bool for index in indices)
    if host_tensors or to_host or has_boolean_index or name in SYNC_OPERATORS:
        record_host_sync(name)
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    args, kwargs = tree_map(lambda leaf: getattr(leaf, "cpu_tensor", leaf), (args, kwargs))
    inputs_by_id = {id(getattr(tensor, "cpu_tensor", tensor)): tensor for tensor in tensors}
    result = operator(*args, **kwargs)

    def wrap_output(value):
        if not isinstance(value, torch.Tensor) or to_host:
            return value
        if id(value) in inputs_by_id and operator._schema.is_mutable:
            return update_layout(inputs_by_id[id(value)], value)
        return FakeDeviceTensor(value)

    return tree_map(wrap_output, result)


def update_layout(tensor, values):
    """Give `tensor` the shape and strides of `values`, after an in-place operation."""
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        with torch._C._DisableTorchDispatch():
            tensor.data = FakeDeviceTensor(values)
    return tensor


FACTORY_OPERATORS = """empty.memory_format empty_strided arange arange.start arange.start_step
    linspace randperm eye _copy_from""".split()
TORCHVISION_OPERATORS = (
    "nms roi_align _roi_align_backward deform_conv2d _deform_conv2d_backward".split()
)
libraries = []
for namespace, names in dict(aten=FACTORY_OPERATORS, torchvision=TORCHVISION_OPERATORS).items():
    libraries.append(torch.library.Library(namespace, "IMPL"))
    for name in names:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")

        def run_kernel(*args, operator=operator, **kwargs):
            if operator is torch.ops.aten._copy_from.default:
                return run_operator(torch.ops.aten.copy_.default, args[1], args[0])
            return run_operator(operator, *args, **kwargs)

        libraries[-1].impl(name, run_kernel, "PrivateUse1")
