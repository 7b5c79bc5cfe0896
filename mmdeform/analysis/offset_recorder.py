"""Record the sampling positions of a model's deformable layers with forward hooks."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from .layer_adapters import create_adapters
from .sampling import Sampling


@contextlib.contextmanager
def record_samplings(
    model: nn.Module,
    hook_context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> Iterator[dict[str, Sampling]]:
    """Yield a dict that stores the sampling of each deformable layer of `model`, by layer name.

    Only the first call of a layer is recorded, in execution order. Each forward hook runs inside
    `hook_context()`, which may handle the hook's exceptions.
    """
    adapters = create_adapters(model)
    samplings: dict[str, Sampling] = {}
    predictions: dict[str, Tensor] = {}

    def store_prediction(name: str, predictor: nn.Module, args: object, output: Tensor) -> None:
        predictions[name] = output.detach()

    def store_sampling(
        name: str,
        layer: nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        output: Tensor,
    ) -> None:
        if name in samplings or not len(output):
            return
        with hook_context(), torch.no_grad():
            arguments = inspect.signature(layer.forward).bind(*args, **kwargs).arguments
            inputs = {
                key: torch.as_tensor(value).detach()  # Attention accepts a list of level shapes.
                for key, value in arguments.items()
                if torch.is_tensor(value) or key == "input_spatial_shapes"
            }
            samplings[name] = adapters[name].compute_sampling(inputs, predictions.get(name))

    with contextlib.ExitStack() as stack:
        for name, adapter in adapters.items():
            if (predictor := adapter.offset_predictor) is not None:
                predictor_hook = functools.partial(store_prediction, name)
                stack.enter_context(predictor.register_forward_hook(predictor_hook))
            hook = functools.partial(store_sampling, name)
            stack.enter_context(adapter.layer.register_forward_hook(hook, with_kwargs=True))
        yield samplings


def filter_samplings[T: Sampling](
    samplings: Mapping[str, Sampling], sampling_type: type[T]
) -> dict[str, T]:
    return {name: value for name, value in samplings.items() if isinstance(value, sampling_type)}
