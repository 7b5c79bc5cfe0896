"""Convert torch's legacy file format to its zip format, without unpickling the file.

mmdet publishes its checkpoints in the legacy format, but recent releases of torch read only the
zip format with `weights_only=True`. A legacy file has five pickles (magic number, version, system
information, content, storage keys), and then each storage as an element count and its bytes.
"""

import io
import pickle
import pickletools
import zipfile
from typing import BinaryIO

import torch

_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_ELEMENT_SIZES = dict(
    Bool=1, Byte=1, Char=1, Short=2, Half=2, BFloat16=2, Int=4, Float=4, Long=8, Double=8
)


def convert_legacy_file(file: BinaryIO) -> BinaryIO:
    """Return a copy of the legacy-format `file` in the zip format.

    A `file` in any other format is returned unchanged.
    """
    if file.read(len(_HEADER)) != _HEADER:
        file.seek(0)
        return file
    for _ in range(2):  # Skip the version and the system information.
        list(pickletools.genops(file))
    content, element_sizes = _convert_content_pickle(file)
    keys = [value for _, value, _ in pickletools.genops(file) if isinstance(value, str)]
    converted = io.BytesIO()
    with zipfile.ZipFile(converted, "w") as archive:
        archive.writestr("archive/data.pkl", content)
        archive.writestr("archive/version", "3\n")
        for key in keys:
            byte_count = int.from_bytes(file.read(8), "little") * element_sizes[key]
            data = file.read(byte_count)
            if len(data) != byte_count:
                raise EOFError(f"storage {key} has {len(data)} of {byte_count} bytes")
            archive.writestr(f"archive/data/{key}", data)
    converted.seek(0)
    return converted


def _convert_content_pickle(file: BinaryIO) -> tuple[bytes, dict[str, int]]:
    """Convert the next pickle in `file` to the zip format's storage ids.

    Return the converted pickle, and the element sizes by storage key. A legacy storage id is
    ("storage", type, key, device, element count, None); the zip format omits the last item.
    """
    start, memo, element_sizes, removed_positions = file.tell(), {}, {}, []
    operations: list[tuple[str, object, int]] = []  # (opcode, argument, position)
    for opcode, argument, position in pickletools.genops(file):
        if opcode.name.endswith("BINPUT"):
            memo[argument] = operations[-1][1]
            continue
        if opcode.name == "BINPERSID":
            (_, storage_type, _), (_, key, _), _, _, view, _ = operations[-6:]
            if view[0] != "NONE":
                raise ValueError(f"storage {key} is a view of another storage")
            type_name = str(storage_type).rpartition(" ")[2].removesuffix("Storage")
            element_sizes[str(key)] = _ELEMENT_SIZES[type_name]
            removed_positions.append(view[2] - start)
        value = memo[argument] if opcode.name.endswith("BINGET") else argument
        operations.append((opcode.name, value, position or 0))
    size = file.tell() - start
    file.seek(start)
    content = bytearray(file.read(size))
    for position in reversed(removed_positions):
        del content[position]
    return bytes(content), element_sizes
