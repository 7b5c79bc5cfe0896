"""Input beyond a stated limit is rejected, and unusual names are read as text."""

import json
import os
import sys

import pytest
from dataset_helpers import read_errors, read_split, write_image, write_text
from hypothesis import given
from hypothesis import strategies as st

from mmdeform.datasets import text_files
from mmdeform.datasets.listing import MAX_DIRECTORY_DEPTH, iterate_files
from mmdeform.datasets.text_files import MAX_NESTING_DEPTH, read_json, read_xml, read_yaml
from mmdeform.errors import DataError

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="uses symlinks or long paths")


@pytest.mark.parametrize(
    ("read_file", "opening", "closing"),
    [(read_json, "[", "]"), (read_yaml, "[", "]"), (read_xml, "<a>", "</a>")],
)
def test_nesting_limit_is_exact(read_file, opening, closing, tmp_path):
    write_text(
        file := tmp_path / "nested", opening * MAX_NESTING_DEPTH + closing * MAX_NESTING_DEPTH
    )
    assert len(read_file(file)) == 1
    for depth in (MAX_NESTING_DEPTH + 1, 100_000):
        write_text(file, opening * depth + closing * depth)
        with pytest.raises(DataError, match="nested: nesting depth exceeds the limit of 100"):
            read_file(file)


def compute_depth(value):
    if not isinstance(value, (list, dict)):
        return 0
    return 1 + max(
        map(compute_depth, value.values() if isinstance(value, dict) else value), default=0
    )


STRINGS = st.text('[]{}"\\é')


@given(
    st.recursive(
        STRINGS, lambda item: st.lists(item) | st.dictionaries(STRINGS, item), max_leaves=8
    )
)
def test_json_depth_excludes_brackets_in_strings(value):
    assert text_files._compute_json_depth(json.dumps(value).encode()) == compute_depth(value)


def test_yaml_alias_expansion_is_limited(tmp_path):
    lines = ["a0: &a0 [x, x]", *(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]" for i in range(1, 60))]
    write_text(file := tmp_path / "data.yaml", "\n".join(lines[:2]))
    assert read_yaml(file)["a1"] == [["x", "x"], ["x", "x"]]
    write_text(file, "\n".join(lines))
    with pytest.raises(DataError, match=r"data\.yaml: node count exceeds the limit of 100,000"):
        read_yaml(file)


@requires_posix
def test_directory_depth_is_limited(tmp_path):
    tmp_path.joinpath(*"a" * (MAX_DIRECTORY_DEPTH + 2)).mkdir(parents=True)
    assert "directory depth exceeds the limit of 100" in read_errors(tmp_path)


@requires_posix
def test_symlink_cycle_is_skipped_and_symlink_expansion_is_limited(tmp_path):
    for index in range(20):
        write_text(tmp_path / f"{index}/file", "")
        for name in "ab":
            (tmp_path / f"{index}/{name}").symlink_to(tmp_path / str(min(index + 1, 19)))
    assert list(iterate_files(tmp_path / "19")) == [tmp_path / "19/file"]
    with pytest.raises(DataError, match="by more than 100 paths"):
        list(iterate_files(tmp_path / "0"))


def write_labelme(root, stem="a", label="nut"):
    for split in ("train", "val"):
        write_image(root / split / f"{stem}.jpg")
        shape = dict(label=label, shape_type="rectangle", points=[[0, 0], [9, 9]])
        write_text(root / split / f"{stem}.json", json.dumps(dict(shapes=[shape])))


def test_system_files_are_ignored(tmp_path):
    write_labelme(tmp_path / "export")
    for name in ("Thumbs.db", "$RECYCLE.BIN/a.xml", "export/train/@eaDir/a.jpg", "__MACOSX/._a"):
        write_text(tmp_path / name, "")
    split = read_split(tmp_path)
    assert (split.count_boxes(), split.parts[0].warnings) == (dict(nut=1), [])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject non-UTF-8 file names")
def test_undecodable_names_are_escaped(tmp_path):
    write_labelme(tmp_path, stem=os.fsdecode(b"caf\xe9"), label="nut\ud800")
    split = read_split(tmp_path)
    assert (split.images[0].id, split.classes) == ("caf\\udce9", ["nut\\ud800"])
    assert read_errors(tmp_path) == ""


def test_unicode_line_separator_does_not_split_class_name(tmp_path):
    write_text(file := tmp_path / "classes.txt", "a\u2028b\r\nc\x85d\n")
    assert text_files.read_lines(file) == ["a\u2028b", "c\x85d"]
