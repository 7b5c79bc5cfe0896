"""Format a config as Python source that preserves every string value when it is parsed."""

from mmengine.config import Config

from .traversal import ConfigNode, map_config_values


class _LiteralString(str):
    """A string whose `repr` escapes `{`.

    mmengine expands `{{...}}` templates in a config's text, even inside string literals.
    """

    def __repr__(self) -> str:
        return super().__repr__().replace("{", r"\x7b")


def escape_templates(settings: ConfigNode, use_formatter: bool = True) -> Config:
    """Return a `Config` of `settings` whose `pretty_text` contains no template.

    If `use_formatter` is True, `pretty_text` runs yapf, which takes about half a second.
    """
    escaped = map_config_values(
        settings, lambda value: _LiteralString(value) if isinstance(value, str) else value
    )
    return Config(escaped, format_python_code=use_formatter)
