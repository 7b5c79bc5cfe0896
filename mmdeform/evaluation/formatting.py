"""Display names of metrics, and formatting of values and class names for tables."""

import re

from terminaltables import AsciiTable

Table = list[list[str]]  # The first row is the header.

_COCO_NAMES = dict(mAP="AP", mAP_50="AP50", mAP_75="AP75")
_COCO_NAMES.update(mAP_s="AP small", mAP_m="AP medium", mAP_l="AP large")
METRIC_NAMES = {
    **{f"coco/bbox_{key}": name for key, name in _COCO_NAMES.items()},
    **{f"coco/segm_{key}": f"mask {name}" for key, name in _COCO_NAMES.items()},
    "pascal_voc/mAP": "VOC mAP (area)",
    "pascal_voc/mAP_11_points": "VOC mAP (11 points)",
    "seg/mean_iu": "mean IU",
    "seg/pixel_accuracy": "pixel accuracy",
    "seg/mean_accuracy": "mean accuracy",
    "seg/frequency_weighted_iu": "frequency-weighted IU",
}
# Control characters, line separators, bidirectional overrides, surrogates and noncharacters.
_UNSAFE_CHARACTER = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_text(text: str) -> str:
    """Return `text` with backslash escapes for characters unsafe in terminals, UTF-8 or XML."""
    return _UNSAFE_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_metric(value: float) -> str:
    """Return `value` with 3 decimals, or "-" for -1 and NaN, which mean "no ground truth"."""
    return f"{value:.3f}" if value >= 0 else "-"


def format_title(subject: str, split: str | None) -> str:
    return f"{subject} on the {split} split" if split else subject


def format_table(title: str, table: Table) -> str:
    """Return `title` followed by `table` as ASCII text, with every cell escaped."""
    return f"{title}:\n{AsciiTable([list(map(escape_text, row)) for row in table]).table}"
