"""Tables of theoretical receptive fields and of effective dilation."""

from ..analysis.offset_statistics import SIZE_GROUPS, DilationTable
from ..evaluation.formatting import Table
from ..tracing import ReceptiveField

FIELDS_TITLE = "Theoretical receptive fields in pixels, at zero offset"
DILATION_TITLE = "Effective dilation, mean ± std"


def build_fields_table(fields: dict[str, ReceptiveField], depth: int | None = 2) -> Table:
    """Return a table of the `fields` of layers nested at most `depth` levels deep.

    Deformable layers are always included. If `depth` is None, all layers are included.
    """
    table = [["layer", "size", "stride", "start", "note"]]
    for name, field in fields.items():
        if depth is not None and name.count(".") >= depth and name not in field.deformable_layers:
            continue
        for index, part in enumerate(field.parts):
            label = (name or "(model)") + (f" [{index}]" if len(field.parts) > 1 else "")
            pairs = map(_format_pair, (part.size, part.stride, part.start))
            table.append([label, *pairs, _format_note(name, part)])
    return table


def _format_pair(pair: tuple[float, float] | None) -> str:
    if pair is None:
        return "?"
    return f"{pair[0]:g}" if pair[0] == pair[1] else f"{pair[0]:g} × {pair[1]:g}"


def _format_note(name: str, field: ReceptiveField) -> str:
    notes = [f"unknown: {field.unknown}"] if field.unknown else ["global"] * field.is_global
    if field.deformable:
        notes.append("deformable" if name in field.deformable_layers else "after deformable")
    return ", ".join(notes)


def build_dilation_table(dilation: DilationTable) -> Table:
    """Return one row per layer of `dilation`, and one column per nonempty size group."""
    columns = [group for group in SIZE_GROUPS if any(group in row for row in dilation.values())]
    table = [["layer", *columns]]
    for layer, row in dilation.items():
        texts = {group: "{mean:.2f} ± {std:.2f}".format(**entry) for group, entry in row.items()}
        table.append([layer, *(texts.get(group, "-") for group in columns)])
    return table
