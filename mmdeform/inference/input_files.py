"""Find the image and video files in the input paths of a command."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..datasets.listing import is_image, iterate_files
from ..errors import DataError
from ..utils.output_files import exclude_generated_files
from .video import is_video

# A file with one of these suffixes and other content is reported as a corrupt video.
_VIDEO_SUFFIXES = ".avi .m4v .mkv .mov .mp4 .mpeg .mpg .webm .wmv".split()


class InputFiles(NamedTuple):
    images: list[Path]
    videos: list[Path]
    skipped: list[Path]  # Unsupported files and mmdeform's outputs in the searched directories.


def find_input_files(paths: Sequence[Path], include_videos: bool = False) -> InputFiles:
    """Classify the files in `paths`, searching directories recursively.

    A file listed directly in `paths` is never skipped. Raise `DataError` if there is no input.
    """
    all_files = dict.fromkeys(
        file for path in paths for file in (iterate_files(path) if path.is_dir() else [path])
    )
    explicit_files = set(paths)
    candidates = explicit_files.union(exclude_generated_files(all_files))
    inputs = InputFiles([], [], [])
    for file in all_files:
        if file not in candidates:
            inputs.skipped.append(file)
        elif include_videos and (file.suffix.lower() in _VIDEO_SUFFIXES or is_video(file)):
            inputs.videos.append(file)
        elif file in explicit_files or is_image(file):
            inputs.images.append(file)
        else:
            inputs.skipped.append(file)
    if not inputs.images and not inputs.videos:
        note = " (outputs of mmdeform are skipped)" if all_files.keys() - candidates else ""
        raise DataError(f"no images in {', '.join(map(str, paths))}{note}")
    return inputs
