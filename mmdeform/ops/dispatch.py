"""Connect an operator to its backends, to autograd and to `torch.library`.

An eager call invokes a backend directly, because the dispatcher is slower than a small kernel.
Compilers, tracers and tensor subclasses use the registered operator. Forward-mode autodiff,
`torch.func` and higher-order derivatives differentiate the `portable` definition.
"""

from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils.flop_counter import register_flop_formula

from .backends import Backend, get_requested_backend, load_backend, run_kernel
from .common import (
    Argument,
    Gradients,
    OperatorType,
    create_empty,
    disable_autocast,
    is_transformed,
    match_layout,
)
from .kernels import portable

type Tensors = tuple[Tensor | None, ...]
type Options = tuple[Argument, ...]

_library = torch.library.Library("mmdeform", "DEF")
_PLAIN_TYPES = frozenset([Tensor, nn.Parameter, type(None)])


def _requires_dispatcher(tensors: Tensors) -> bool:
    return (
        not _PLAIN_TYPES.issuperset(map(type, tensors))
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or tensors[0].is_meta  # type: ignore[union-attr]
    )


def is_eager(tensor: Tensor) -> bool:
    """Return whether operations on `tensor` run eagerly, without tracing or transforms."""
    return not (
        torch.compiler.is_compiling() or is_transformed() or _requires_dispatcher((tensor,))
    )


class Operator:
    """The registered operator `torch.ops.mmdeform.<name>`, with its autograd support.

    The operator's arguments are the tensors, the options and the backend name, in that order.

    Args:
        create_output: allocates the result. Its signature, tensors first, defines the schema.
        pack_options: converts the schema's arguments to the options that a backend takes.
    """

    def __init__(
        self,
        name: str,
        operator_type: OperatorType,
        create_output: Callable[..., Tensor],
        pack_options: Callable[..., Options] = lambda *_: (),
    ) -> None:
        self.type, self.create_output = operator_type, create_output
        self.pack_options, self.backward_name = pack_options, f"{operator_type}_backward"
        schema = torch.library.infer_schema(create_output, mutates_args=())
        parameters = schema[1 : schema.rindex(")")] + ", str backend"
        self.tensor_count = parameters.count("Tensor")
        _library.define(f"{name}({parameters}) -> Tensor")
        _library.define(
            f"{name}_backward(Tensor grad, bool[] needs_grad, {parameters}) -> Tensor[]"
        )
        self.forward_op = getattr(torch.ops.mmdeform, name).default
        self.backward_op = getattr(torch.ops.mmdeform, f"{name}_backward").default
        _library.impl(name, self._run_autograd_kernel, "Autograd")
        _library.impl(name, self._run_definition, "FuncTorchBatchedDecomposition")
        _library.impl(name, self._run_forward_kernel, "CompositeExplicitAutograd")
        _library.impl(f"{name}_backward", self._run_backward_kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self.forward_op, lambda *args: create_output(*args[:-1]))
        torch.library.register_fake(self.backward_op, self._create_gradients)

    def __call__(self, tensors: Tensors, options: Options) -> Tensor:
        backend = get_requested_backend()
        if torch.compiler.is_compiling():
            return self.forward_op(*tensors, *options, backend)
        if is_transformed():
            return self.compute_definition(*tensors, *options)
        if _requires_dispatcher(tensors):
            return self.forward_op(*tensors, *options, backend)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return _OperatorFunction.apply((self, options, backend), *tensors)
        return self.run_forward(tensors, options, backend)[0]

    def register_flops(self, count_flops: Callable[..., int], factors: Sequence[int]) -> None:
        """Register FLOP formulas for the forward and the backward operator.

        The forward pass and each product of the backward pass cost `count_flops(*shapes)`.
        `factors[i]` identifies the product that the gradient of tensor `i` requires; 0 means no
        product.
        """

        def count_forward_flops(*shapes: torch.Size, out_shape: torch.Size) -> int:
            return count_flops(*shapes)

        def count_backward_flops(
            _: torch.Size, needs: list[bool], *shapes: torch.Size, **__: object
        ) -> int:
            products = {factor for factor, needed in zip(factors, needs) if factor and needed}
            return len(products) * count_flops(*shapes)

        register_flop_formula(self.forward_op.overloadpacket)(count_forward_flops)
        register_flop_formula(self.backward_op.overloadpacket)(count_backward_flops)

    def compute_definition(self, *arguments: Argument) -> Tensor:
        """Compute the operator's result for `arguments` with differentiable torch operations."""
        with disable_autocast():
            return portable.DEFINITIONS[self.type](
                *arguments[: self.tensor_count], *self.pack_options(*arguments)
            )

    def run_forward(
        self, tensors: Tensors, options: Options, backend: str
    ) -> tuple[Tensor, Tensors]:
        """Return the output, and any operands that the backend converted for its backward pass."""
        output = self.create_output(*tensors, *options)

        def call_backend(module: ModuleType) -> Tensors | None:
            return getattr(module, self.type)(
                output, *tensors, *self.pack_options(*tensors, *options)
            )

        return output, run_kernel(self.type, backend, tensors, call_backend) or ()

    def run_backward(
        self,
        grad: Tensor,
        needs_grad: Sequence[bool],
        saved: Tensors,
        options: Options,
        backend: str,
    ) -> Gradients:
        tensors, converted = saved[: self.tensor_count], saved[self.tensor_count :]

        def call_backend(module: ModuleType) -> Gradients:
            # Only Triton takes `converted`, so a fallback backend must not receive it.
            extra = converted if converted and module is load_backend(Backend.TRITON) else ()
            function = getattr(module, self.backward_name)
            return function(
                grad, needs_grad, *tensors, *self.pack_options(*tensors, *options), *extra
            )

        return run_kernel(self.type, backend, tensors, call_backend)

    def _split_arguments(self, arguments: tuple) -> tuple[Tensors, Options, str]:
        return arguments[: self.tensor_count], arguments[self.tensor_count : -1], arguments[-1]

    def _run_definition(self, *arguments: Argument) -> Tensor:
        return self.compute_definition(*arguments[:-1])

    def _run_autograd_kernel(self, *arguments: Argument) -> Tensor:
        if is_transformed():
            return self._run_definition(*arguments)
        tensors, options, backend = self._split_arguments(arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return _OperatorFunction.apply((self, options, backend), *tensors)
        with torch._C._AutoDispatchBelowAutograd():
            return self.forward_op(*arguments)

    def _run_forward_kernel(self, *arguments: Argument) -> Tensor:
        with torch.no_grad():
            return self.run_forward(*self._split_arguments(arguments))[0]

    def _run_backward_kernel(
        self, grad: Tensor, needs_grad: list[bool], *arguments: Argument
    ) -> list[Tensor]:
        with torch.no_grad():
            grads = self.run_backward(grad, needs_grad, *self._split_arguments(arguments))
        return [
            match_layout(result, tensor)  # type: ignore[arg-type]
            for result, tensor, needed in zip(grads, arguments, needs_grad)
            if needed
        ]

    def _create_gradients(
        self, _: Tensor, needs_grad: list[bool], *tensors: Tensor
    ) -> list[Tensor]:
        return [create_empty(t.shape, t) for t, needed in zip(tensors, needs_grad) if needed]


class _Context(FunctionCtx):
    call: tuple[Operator, Options, str]
    saved_tensors: Tensors
    needs_input_grad: tuple[bool, ...]


class _OperatorFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, call: tuple[Operator, Options, str], *tensors: Tensor) -> Tensor:
        operator, options, backend = ctx.call = call
        converted: Tensors = ()
        if _requires_dispatcher(tensors):
            output = operator.forward_op(*tensors, *options, backend)
        else:
            output, converted = operator.run_forward(tensors, options, backend)
        ctx.save_for_backward(*tensors, *converted)  # type: ignore[arg-type]
        return output

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> Gradients:
        (operator, options, backend), saved = ctx.call, ctx.saved_tensors
        tensors, needs_grad = saved[: operator.tensor_count], ctx.needs_input_grad[1:]
        is_batched = torch._C._functorch.is_legacy_batchedtensor(grad)
        if torch.is_grad_enabled() or is_batched or is_transformed():
            definition = operator.compute_definition
            return None, *portable.compute_gradients(
                definition, grad, needs_grad, *tensors, *options, keep_history=True
            )
        if _requires_dispatcher((grad, *tensors)):
            grads = iter(operator.backward_op(grad, needs_grad, *tensors, *options, backend))
            return None, *(next(grads) if needed else None for needed in needs_grad)
        results = operator.run_backward(grad, needs_grad, saved, options, backend)
        return None, *[result if needed else None for result, needed in zip(results, needs_grad)]
