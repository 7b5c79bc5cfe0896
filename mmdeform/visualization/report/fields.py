"""The report's receptive field section: an interactive view, figures and tables."""

import base64
from collections.abc import Iterable, Iterator, Sequence

from markupsafe import Markup
from PIL import Image
from torch import Tensor

from ...analysis.figures import denormalize_input, draw_attention, draw_detection, draw_fields
from ...analysis.image_view import ImageView
from ...analysis.offset_statistics import DilationTable
from ..tables import DILATION_TITLE, FIELDS_TITLE, build_dilation_table, build_fields_table
from .rendering import encode_data_url, render_template

_MIN_SCORE = 0.3


def render_fields_section(
    views: Iterable[tuple[str, ImageView]],
    classes: Sequence[str],
    max_detections: int = 3,
    dilation: DilationTable | None = None,
    model_name: str = "",
) -> Markup:
    """Return the HTML of the receptive field section. `views` yields (image name, view) pairs."""
    images: list[dict[str, object]] = []
    figures_by_image = []
    tables = {DILATION_TITLE: build_dilation_table(dilation)} if dilation else {}
    for name, view in views:
        if not images:
            tables[f"{FIELDS_TITLE}, for {name}"] = build_fields_table(view.fields)
        images.append(_build_interactive_data(name, view))
        figures_by_image.append((name, list(_draw_figures(view, classes, max_detections))))
    context = dict(images=images, figures_by_image=figures_by_image, tables=tables)
    return render_template("fields", model_name=model_name, **context)


def replace_fields_section(page: bytes, section: Markup) -> bytes:
    """Return the HTML `page` with its receptive field section replaced by `section`."""
    head = page.rpartition(b"</html>")[0].partition(b'<section id="fields">')[0]
    return b"%s%s\n</html>" % (head, section.encode())


def _build_interactive_data(name: str, view: ImageView) -> dict[str, object]:
    """Return the JSON data that the script in `fields.html` reads for one image."""
    layers = {
        layer: dict(
            start=field.origin,
            stride=field.stride,
            extents=[
                field.get_extents(a).nan_to_num(0, 0, 0).round().int().tolist() for a in (0, 1)
            ],
            chain=view.get_layer_chain(layer),
        )
        for layer, field in view.maps.items()
        if layer and not layer.endswith("conv_offset")
    }
    taps = {}
    for layer in view.deformable_layers:
        displacement, weight = view.compute_taps(layer)
        taps[layer] = dict(
            shape=weight.shape,
            displacement=_encode_base64((8 * displacement).clamp(-32767, 32767), "<i2"),  # 1/8 px.
            weights=_encode_base64((255 * (weight / weight.max().clamp(min=1e-30))).ceil(), "u1"),
        )
    url = encode_data_url(Image.fromarray(denormalize_input(view)))
    return dict(name=name, url=url, layers=layers, taps=taps, main_layer=view.main_layer)


def _encode_base64(values: Tensor, dtype: str) -> str:
    return base64.b64encode(values.nan_to_num().round().numpy().astype(dtype).tobytes()).decode()


def _draw_figures(
    view: ImageView, classes: Sequence[str], max_detections: int
) -> Iterator[tuple[str, Image.Image]]:
    """Yield a (caption, image) pair for each figure of `view`, for up to `max_detections` boxes."""
    detections, boxes, indices = view.detections, view.get_ground_truth()[0], []
    if detections is not None:
        order = detections.scores.argsort(descending=True, stable=True)
        indices = order[detections.scores[order] >= _MIN_SCORE].tolist()
        boxes = boxes if len(boxes) else detections.bboxes[indices]
    subject = "Sampling points" if view.deformable_layers else "Theoretical fields"
    caption = f"{subject} (top) and effective fields (bottom) of cells of {view.main_layer}."
    yield caption, draw_fields(view, boxes)
    if view.attentions:
        yield "Sampling points of deformable attention, on all levels.", draw_attention(view, boxes)
    for index in indices[:max_detections]:
        name, score = classes[int(detections.labels[index])], float(detections.scores[index])
        yield f"A detection of {name}, with score {score:.2f}.", draw_detection(view, index)
