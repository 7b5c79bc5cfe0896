"""Backend implementations. `portable` defines the results, and other backends must match them.

A backend has two functions for each operator, named as in `portable`:

- `NAME(output, *arguments)` fills `output`. It may return converted operands for the backward pass.
- `NAME_backward(grad_output, needs_grad, *arguments, *converted)` returns one gradient, in any
  layout, for each tensor argument. It may return None where `needs_grad` is false.
"""
