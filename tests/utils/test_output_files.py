import hashlib

import numpy as np
import pytest

from mmdeform.errors import UserError
from mmdeform.utils.output_files import (
    MANIFEST_NAME,
    OutputWriter,
    UniqueNames,
    create_unique_directory,
    exclude_generated_files,
    mark_generated_directory,
)
from mmdeform.utils.validation import require_integer


def test_writer_replaces_only_unchanged_output_of_same_command(tmp_path):
    path = tmp_path / "out.json"
    for content in (b"first", b"second"):
        OutputWriter("test").write_file(path, content)
    assert path.read_bytes() == b"second"
    assert OutputWriter("train").find_writable_path(path).name == "out_2.json"
    assert OutputWriter("test", replace=False).find_writable_path(path).name == "out_2.json"
    path.write_bytes(b"edited")
    with pytest.raises(UserError, match="not an unchanged output of `test`"):
        OutputWriter("test").write_file(path, b"third")
    assert path.read_bytes() == b"edited"


def test_writer_reads_existing_manifest_format(tmp_path):
    (tmp_path / "out.json").write_bytes(b"{}")
    (tmp_path / MANIFEST_NAME).write_text(f"test {hashlib.sha256(b'out.json/{}').hexdigest()}\n")
    assert OutputWriter("test").owns_file(tmp_path / "out.json")


def test_writer_does_not_follow_symlink(tmp_path):
    (link := tmp_path / "out.json").symlink_to(tmp_path / "target.json")
    assert OutputWriter("test").write_default_file(link, b"{}").name == "out_2.json"
    assert not (tmp_path / "target.json").exists()


def test_failed_write_keeps_previous_content(tmp_path):
    writer, path = OutputWriter("test"), tmp_path / "out.json"
    writer.write_file(path, b"previous")
    with pytest.raises(OSError, match="out.json"), writer.stage_file(path) as temporary_path:
        temporary_path.write_bytes(b"partial")
        raise OSError(28, "No space left on device")
    assert path.read_bytes() == b"previous"
    assert {file.name for file in tmp_path.iterdir()} == {"out.json", MANIFEST_NAME}


def test_file_created_during_write_is_not_replaced(tmp_path):
    path = tmp_path / "clip.mp4"
    with pytest.raises(UserError), OutputWriter("predict").stage_file(path) as temporary_path:
        temporary_path.write_bytes(b"generated")
        path.write_bytes(b"user data")
    assert path.read_bytes() == b"user data"


def test_only_unchanged_outputs_are_excluded_from_inputs(tmp_path):
    paths = [tmp_path / name for name in ("photo.jpg", "edited.jpg", "output.jpg", "plots/a.png")]
    mark_generated_directory(tmp_path / "plots")
    for path in paths[1:3]:
        OutputWriter("test").write_file(path, b"generated")
    for path in (*paths[:2], paths[3]):
        path.write_bytes(b"other content")
    assert list(exclude_generated_files(paths)) == paths[:2]


def test_duplicate_names_get_numeric_suffix(tmp_path):
    unique_names = UniqueNames()
    assert list(map(unique_names, ["a.png", "b/A.jpg", "a_2.png"])) == ["a", "A_2", "a_2_2"]
    assert [create_unique_directory(tmp_path / "run").name for _ in range(2)] == ["run", "run_2"]


@pytest.mark.parametrize("value", [0, 9, 2.0, True, "3", None])
def test_require_integer_rejects_invalid_value(value):
    assert require_integer("--seeds", np.int64(8), 1, 8) == 8
    with pytest.raises(UserError, match=f"--seeds must be an integer from 1 to 8, got {value!r}"):
        require_integer("--seeds", value, 1, 8)
