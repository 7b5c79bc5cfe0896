"""Text, JSON, YAML and XML readers with size limits. Every failure is a `DataError`."""

import json
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import yaml
from defusedxml import DefusedXmlException, ElementTree

from ..errors import DataError

MAX_NESTING_DEPTH = 100
MAX_YAML_NODES = 100_000  # After alias expansion.
_CHARACTERS_PER_NODE = 100  # A longer scalar counts as several nodes.
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))


def read_bytes(file: Path, max_size: int = -1) -> bytes:
    """Return the content of `file`, or its first `max_size` bytes."""
    try:
        with open(file, "rb") as stream:
            return stream.read(max_size)
    except OSError as error:
        raise DataError(f"{file}: cannot read the file: {error.strerror}") from None


def read_prefix(file: Path, max_size: int) -> bytes:
    """Return the first `max_size` bytes of `file` without NULs, so that UTF-16 is recognized."""
    return read_bytes(file, max_size).replace(b"\0", b"")


def _decode_text(file: Path, content: bytes, encoding: str = "utf-8-sig") -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        raise DataError(f"{file}: invalid encoding ({error}); save it as UTF-8") from None


def read_lines(file: Path) -> list[str]:
    """Return the stripped lines of `file`. Only CR, LF and CRLF are line separators."""
    text = _decode_text(file, read_bytes(file)).replace("\r\n", "\n").replace("\r", "\n")
    return [line.strip() for line in text.rstrip().split("\n")]


def _validate_depth(file: Path, depth: int) -> None:
    if depth > MAX_NESTING_DEPTH:
        raise DataError(f"{file}: nesting depth exceeds the limit of {MAX_NESTING_DEPTH}")


def _compute_json_depth(content: bytes) -> int:
    """Return the maximum nesting depth of the brackets outside strings in UTF-8 `content`."""
    if b"\\" in content:
        content = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    symbols = np.frombuffer(content.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
    is_quote = symbols == ord('"')
    brackets = symbols[~(is_quote | np.logical_xor.accumulate(is_quote))]
    is_opening = (brackets == ord("[")) | (brackets == ord("{"))
    return int((2 * is_opening.view(np.int8) - 1).cumsum(dtype=np.int32).max(initial=0))


def read_json(file: Path) -> object:
    """Return the parsed content of `file`."""
    content = read_bytes(file)
    encoding = json.detect_encoding(content)
    text = _decode_text(file, content, encoding)
    _validate_depth(file, _compute_json_depth(content if encoding == "utf-8" else text.encode()))
    del content  # Annotation files reach hundreds of megabytes.
    try:
        return json.loads(text)
    except ValueError as error:
        raise DataError(f"{file}: invalid JSON ({error})") from None


def _validate_yaml_size(file: Path, text: str) -> None:
    """Raise `DataError` if the YAML `text` exceeds `MAX_NESTING_DEPTH` or `MAX_YAML_NODES`."""
    node_count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # (anchor, node count at its start)
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.AliasEvent):
            node_count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_NODE
            node_count += anchor_sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, node_count))
            node_count += 1
            _validate_depth(file, len(open_collections))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = node_count - start_count
        if node_count > MAX_YAML_NODES:
            raise DataError(
                f"{file}: node count exceeds the limit of {MAX_YAML_NODES:,}, with aliases expanded"
            )


def read_yaml(file: Path) -> object:
    """Return the parsed content of `file`. Scalars are strings, so `no` and `007` are preserved."""
    text = _decode_text(file, read_bytes(file))
    try:
        _validate_yaml_size(file, text)
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise DataError(f"{file}: invalid YAML ({' '.join(str(error).split())})") from None


def read_xml(file: Path) -> Element:
    """Return the root element of `file`, with namespaces removed from all tags."""
    content = read_bytes(file)
    try:
        root = ElementTree.fromstring(content)
    except DefusedXmlException:
        raise DataError(f"{file}: declares XML entities, which are not supported") from None
    except (LookupError, ValueError) as error:
        raise DataError(f"{file}: unsupported encoding ({error}); save it as UTF-8") from None
    except ParseError as error:
        _decode_text(file, content)  # The parser reports an invalid encoding as a syntax error.
        raise DataError(f"{file}: invalid XML ({error})") from None
    elements, depth = [root], 0
    while elements:
        _validate_depth(file, depth := depth + 1)
        for element in elements:
            element.tag = element.tag.rpartition("}")[2]
        elements = [child for element in elements for child in element]
    return root


def escape_surrogates(text: str) -> str:
    """Return `text` with lone surrogates, which UTF-8 cannot encode, as backslash escapes."""
    return text.encode(errors="backslashreplace").decode()
