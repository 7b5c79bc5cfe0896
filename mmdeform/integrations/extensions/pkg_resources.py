"""The version lookup of `pkg_resources`, which setuptools no longer includes."""

from importlib.metadata import PackageNotFoundError as DistributionNotFound
from importlib.metadata import distribution as get_distribution

__all__ = ["DistributionNotFound", "fixup_namespace_packages", "get_distribution"]


def fixup_namespace_packages(path: str) -> None:
    """Do nothing, because this module declares no namespace packages.

    pytest's `syspath_prepend` imports this function whenever `pkg_resources` is loaded.
    """
