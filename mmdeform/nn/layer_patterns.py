"""Select submodules by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def match_layer_names(names: Iterable[str], pattern: str) -> list[str]:
    """Return the `names` that match the glob `pattern`, or whose ancestor module matches it.

    An empty `pattern` is the name of the root module, so it matches every name.
    """
    return [
        name
        for name in names
        if not pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    ]
