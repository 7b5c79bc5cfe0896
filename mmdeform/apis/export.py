"""Export a checkpoint's model to an ONNX file."""

import importlib.util
import sys
from pathlib import Path

from ..config.image_size import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from ..errors import UserError
from ..inference.predictor import Predictor
from ..utils.output_files import OutputWriter
from ..utils.validation import require_integer


def require_export_packages() -> None:
    """Raise `UserError` if a package of the `export` extra is not installed."""
    packages = "onnx", "onnxscript", "onnxruntime"
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        message = f"export requires additional packages: pip install {' '.join(missing)}"
        if "onnxruntime" in missing and sys.version_info >= (3, 15):
            message += ". onnxruntime 1.32 has no build for Python 3.15: use Python 3.12 to 3.14"
        raise UserError(message)


def export_model(
    predictor: Predictor,
    output_path: Path,
    input_size: tuple[int, int] | None = None,
    batch_size: int | None = None,
) -> str:
    """Write `predictor`'s model to `output_path`, and return a summary of the parity check.

    `input_size` is the static (height, width) of the input. If `batch_size` is set, the
    input and the outputs have a batch axis.
    """
    from ..export.exporter import ExportSource, export_verified_model
    from ..export.preprocessing import InputRange, InputShape

    for length in input_size or ():
        require_integer("--input-size", length, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE)
    if batch_size is not None:
        require_integer("--batch-size", batch_size)
        if input_size is None:
            raise UserError("--batch-size requires --input-size HEIGHT WIDTH")
    outputs = OutputWriter("export")
    outputs.require_writable(output_path)
    bit_depth = predictor.bit_depth if predictor.trained_on_16_bits else None
    input_range = InputRange(predictor.intensity_range, bit_depth)
    metadata: dict[str, object] = dict(classes=predictor.classes)
    if predictor.task.boxes:
        metadata["score_threshold"] = predictor.score_threshold
    source = ExportSource(predictor.model, predictor.pipeline, predictor, input_range, metadata)
    onnx_model, summary = export_verified_model(source, InputShape(input_size, batch_size))
    outputs.write_file(output_path, onnx_model.SerializeToString())
    return summary
