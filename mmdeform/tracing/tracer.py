"""A dispatch mode that stores a `TracedField` for every tensor that depends on the image."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .bounds import AxisBounds, TracedField
from .rules import OperatorCall, UnsupportedOperation, get_rule

# These operators read the shape and dtype of their input, but not its values.
_FACTORY_OPS = {"zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"}
_FACTORY_OPS |= {"new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"}
_OVERWRITTEN = TracedField(unknown="part of a tensor was overwritten in place")

Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # Storage offset, shape and strides.


def collect_tensors(value: object) -> list[Tensor]:
    """Return the tensors in `value`, which may be a nested container."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _get_layout(tensor: Tensor) -> Layout:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def _create_meta_tensor(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Tracer(TorchDispatchMode):
    """A dispatch mode that propagates bounds from `image` through every executed operator."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.module_stack = [""]  # The names of the running modules. The caller updates it.
        self._escape_reason: str | None = None
        # Keyed by storage, so that a write through one view invalidates the other views.
        self._fields = weakref.WeakKeyDictionary[UntypedStorage, dict[Layout, TracedField]]()
        bounds = tuple(AxisBounds.from_image(image.shape, dim) for dim in (-2, -1))
        self.set_field(image, TracedField(bounds))

    def set_field(self, tensor: Tensor, field: TracedField) -> None:
        self._fields.setdefault(tensor.untyped_storage(), {})[_get_layout(tensor)] = field

    def get_field(self, tensor: Tensor) -> TracedField | None:
        """Return the field of `tensor`, or None if it does not depend on the image."""
        views = self._fields.get(tensor.untyped_storage())
        return None if views is None else views.get(_get_layout(tensor), _OVERWRITTEN)

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = op._schema.name.split("::")[1].rstrip("_")
        tensors = collect_tensors((args, kwargs))
        fields = {id(tensor): field for tensor in tensors if (field := self.get_field(tensor))}
        if not fields or name in _FACTORY_OPS:
            return op(*args, **kwargs)
        arguments = {argument.name: argument.default_value for argument in op._schema.arguments}
        arguments.update(zip(list(arguments), args), **kwargs)
        is_inplace_view = torch.Tag.inplace_view in op.tags
        if is_inplace_view:  # The rule needs the shape of the input before the call.
            arguments["self"] = _create_meta_tensor(args[0])
            fields = {id(arguments["self"]): fields[id(args[0])]}
        if name == "convolution":  # Only the output shape matters, so the arithmetic is skipped.
            shape = op(*tree_map_only(Tensor, _create_meta_tensor, args), **kwargs).shape
            result = args[0].new_zeros(shape)
        else:
            result = op(*args, **kwargs)
        if name == "_local_scalar_dense" and not isinstance(result, bool):
            self._escape_reason = "a value that depends on the image was read into Python"
        if name == "copy":
            fields.pop(id(args[0]), None)
        for index, output in enumerate(collect_tensors(result)):
            call = OperatorCall(op, name, arguments, output, index, {})
            field = self._propagate_fields(call, fields)
            is_write = op._schema.is_mutable and not is_inplace_view
            if is_write and (fields.keys() != {id(output)} or field.unknown):
                self._fields[output.untyped_storage()] = {}
            self.set_field(output, field)
        return result

    def _propagate_fields(self, call: OperatorCall, fields: dict[int, TracedField]) -> TracedField:
        """Return the field of `call.output`, given the `fields` of the arguments by tensor id."""
        layers = [layer for field in fields.values() for layer in field.deformable_layers]
        if call.name == "deform_conv2d":  # The field at zero offset ignores the offset branch.
            ignored_ids = id(call["offset"]), id(call["mask"])
            fields = {key: field for key, field in fields.items() if key not in ignored_ids}
            layers.append(self.module_stack[-1])
        result = TracedField(deformable_layers=tuple(dict.fromkeys(layers)))
        unknown = next((f.unknown for f in fields.values() if f.unknown), self._escape_reason)
        rule, no_rule = get_rule(call.op, call.name), f"no rule for {call.op._schema.name}"
        if unknown or rule is None or not fields or not call.output.numel():
            return replace(result, unknown=unknown or no_rule)
        try:
            y, x = (
                rule(replace(call, bounds_by_id={key: f.bounds[axis] for key, f in fields.items()}))
                for axis in range(2)
            )
        except UnsupportedOperation as error:
            return replace(result, unknown=f"{no_rule} {error}")
        if y.dim is not None and y.dim == x.dim:  # The order of tokens does not define a stride.
            input_bounds = next(iter(fields.values())).bounds
            y, x = (replace(new, stride=old.stride) for new, old in zip((y, x), input_bounds))
        return replace(result, bounds=(y, x))
