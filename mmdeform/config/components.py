"""Look up registered components by name, without importing a module that the name refers to."""

import inspect
from collections.abc import Callable, Iterator, Sequence

import mmdet.registry
from mmengine.registry import Registry

from .. import register_all_modules

ALL_REGISTRIES = [value for value in vars(mmdet.registry).values() if isinstance(value, Registry)]
MODEL_REGISTRIES = [mmdet.registry.MODELS, mmdet.registry.TASK_UTILS, mmdet.registry.TRANSFORMS]


def find_components(name: str, registries: Sequence[Registry]) -> Iterator[Callable]:
    """Yield each class or function registered as `name` in `registries` or their parents."""
    register_all_modules()
    for registry in registries:
        registry.import_from_location()
        if name in registry.module_dict:
            yield registry.module_dict[name]
        elif registry.parent:
            yield from find_components(name, [registry.parent])


def get_parameter_defaults(name: str, registries: Sequence[Registry]) -> dict[str, object]:
    """Return the default values of the component `name`, keyed by parameter name.

    The parameters of base classes are included. A required parameter has the value
    `Parameter.empty`.
    """
    defaults: dict[str, object] = {}
    for component in find_components(name, registries):
        constructors = [base.__init__ for base in getattr(component, "__mro__", ())]
        for constructor in constructors or [component]:
            for parameter in inspect.signature(constructor).parameters.values():
                if defaults.get(parameter.name, parameter.empty) is parameter.empty:
                    defaults[parameter.name] = parameter.default
    return defaults
