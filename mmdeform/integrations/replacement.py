"""Replace the deformable operators of an existing model with mmdeform's.

Each such module gets a generated subclass. The subclass's `forward` runs the upstream code, in
which the operator's global name refers to mmdeform's operator. Other instances of the upstream
class are unaffected.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace

import torchvision
from torch import nn

from .. import ops
from . import mmcv_signatures, transformers_signatures

# Keys are "package.name" of an upstream function or `torch.autograd.Function`.
_OPERATORS: dict[str, Callable[..., object]] = {
    "torchvision.deform_conv2d": ops.deform_conv2d,
    "mmcv.DeformConv2dFunction": mmcv_signatures.deform_conv2d,
    "mmcv.ModulatedDeformConv2dFunction": mmcv_signatures.modulated_deform_conv2d,
    "mmcv.DeformRoIPoolFunction": ops.deform_roi_pool,
    "mmcv.MultiScaleDeformableAttnFunction": mmcv_signatures.apply_attention,
    "mmcv.multi_scale_deformable_attn_pytorch": ops.deform_attention,
    "transformers.multi_scale_deformable_attention": ops.deform_attention,
    "transformers.multi_scale_deformable_attention_v2": transformers_signatures.apply_attention_v2,
}
_FORWARD_METHODS = {
    "transformers.MultiScaleDeformableAttention": transformers_signatures.forward_attention
}


def replace_operators(model: nn.Module) -> list[str]:
    """Make the deformable layers of `model` use mmdeform's kernels, and return their names.

    This modifies the torchvision, mmcv and transformers layers in place. Parameters, state dict
    keys and hooks are unchanged.
    """
    subclasses = {cls: _create_subclass(cls) for cls in set(map(type, model.modules()))}
    names = []
    for name, module in model.named_modules():
        attributes = vars(module)  # D-FINE stores the operator in an attribute.
        attributes.update(_find_operators(attributes))
        # An instance's own `forward`, such as accelerate's, would bypass the subclass.
        if "forward" not in attributes and (subclass := subclasses[type(module)]):
            module.__class__ = subclass
        functions = [value for value in attributes.values() if inspect.isfunction(value)]
        if hasattr(module, "_upstream_class") or set(functions) & set(_OPERATORS.values()):
            names.append(name)
    return names


def _get_qualified_name(value: type | FunctionType) -> str:
    return f"{str(value.__module__).partition('.')[0]}.{value.__name__}"


def _find_operators(namespace: dict[str, object]) -> dict[str, object]:
    """Return mmdeform's replacement for each upstream operator in `namespace`, by name."""
    replacements: dict[str, object] = {}
    for name, value in namespace.items():
        # mmcv defines `deform_conv2d = DeformConv2dFunction.apply`.
        source = value.__self__ if isinstance(value, (MethodType, BuiltinMethodType)) else value
        if isinstance(source, (type, FunctionType)) and (
            operator := _OPERATORS.get(_get_qualified_name(source))
        ):
            is_class = isinstance(value, type)
            replacements[name] = SimpleNamespace(apply=operator) if is_class else operator
    return replacements


def _create_torchvision_proxies(namespace: dict[str, object]) -> dict[str, SimpleNamespace]:
    """Return proxies of the torchvision modules in `namespace`, with mmdeform's operator."""
    module, package = torchvision.ops.deform_conv, torchvision.ops
    operator = dict(deform_conv2d=ops.deform_conv2d)
    module_proxy = SimpleNamespace(**vars(module) | operator)
    package_proxy = SimpleNamespace(**vars(package) | operator | dict(deform_conv=module_proxy))
    root_proxy = SimpleNamespace(**vars(torchvision) | dict(ops=package_proxy))
    proxies = (module, module_proxy), (package, package_proxy), (torchvision, root_proxy)
    return {
        name: proxy
        for name, value in namespace.items()
        for original, proxy in proxies
        if value is original
    }


def _iterate_name_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and its nested functions that use an entry of `co_names`."""
    yield from (item for item in dis.get_instructions(code) if item.opcode in dis.hasname)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_name_instructions(constant)


def _replace_names(code: CodeType, aliases: dict[str, str]) -> CodeType:
    """Return a copy of `code` and its nested functions that uses `aliases[name]` for each name."""
    return code.replace(
        co_names=tuple(aliases.get(name, name) for name in code.co_names),
        co_consts=tuple(
            _replace_names(constant, aliases) if isinstance(constant, CodeType) else constant
            for constant in code.co_consts
        ),
    )


def _rebind_operators(function: object) -> FunctionType | None:
    """Return a copy of `function` that calls mmdeform's operators.

    Return None if `function` calls no replaceable operator.
    """
    if not isinstance(function, FunctionType):
        return None
    code, namespace, closure = function.__code__, function.__globals__, function.__closure__ or ()
    wrapped = getattr(function, "__wrapped__", None)
    if rebound := _rebind_operators(wrapped):  # `function` is a decorator's wrapper.
        closure = tuple(CellType(rebound) if c.cell_contents is wrapped else c for c in closure)
    else:
        instructions = list(_iterate_name_instructions(code))
        names = {item.argval for item in instructions}
        # Attributes share `co_names` with globals, and must not be renamed.
        other_names = {item.argval for item in instructions if item.opname != "LOAD_GLOBAL"}
        referenced = {name: namespace[name] for name in names - other_names if name in namespace}
        operators = _find_operators(referenced)
        if "deform_conv2d" in names:
            operators.update(_create_torchvision_proxies(referenced))
        if not operators:
            return None
        # A copy of `namespace` would miss later assignments to the module's globals.
        aliases = {name: f"_mmdeform_{name}" for name in operators}
        namespace.update({aliases[name]: operator for name, operator in operators.items()})
        code = _replace_names(code, aliases)
    copy = FunctionType(code, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    return copy


def _create_subclass(upstream: type[nn.Module]) -> type[nn.Module] | None:
    """Return a subclass of `upstream` that calls mmdeform's operators.

    Return None if `upstream` calls no replaceable operator, or is already such a subclass.
    """
    if hasattr(upstream, "_upstream_class"):
        return None
    # Follow `super().forward` calls up the MRO.
    overrides = {}
    for base in upstream.__mro__:
        forward = vars(base).get("forward")
        if method := _FORWARD_METHODS.get(_get_qualified_name(base)) or _rebind_operators(forward):
            overrides[base] = type(base.__name__, (base,), dict(forward=method))
        if inspect.isfunction(forward) and "super" not in inspect.unwrap(forward).__code__.co_names:
            break
    if not overrides:
        return None
    bases = overrides.pop(upstream, upstream), *overrides.values()
    attributes = dict(_upstream_class=upstream, __reduce_ex__=_reduce_module)
    return type(upstream.__name__, bases, attributes)


def _reduce_module(module: nn.Module, protocol: int) -> tuple[object, ...]:
    """Return pickle data for `module` that names its upstream class.

    The generated subclass cannot be imported, so `_allocate_module` recreates it.
    """
    return _allocate_module, (module._upstream_class,), module.__getstate__()


def _allocate_module(upstream: type[nn.Module]) -> nn.Module:
    return object.__new__(_create_subclass(upstream) or upstream)
