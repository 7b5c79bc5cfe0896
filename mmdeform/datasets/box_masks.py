"""Instance masks cropped to their boxes, which bounds the memory needed for a large image."""

import dataclasses

import numpy as np

from .instance_masks import RLE, compress_rle


@dataclasses.dataclass
class BoxMask:
    """A mask whose top-left pixel is at (`top`, `left`) in the image."""

    top: int
    left: int
    pixels: np.ndarray  # [h, w] bool

    @classmethod
    def from_mask(cls, mask: np.ndarray, top: int = 0, left: int = 0) -> "BoxMask":
        """Return `mask` cropped to its nonzero pixels. (`top`, `left`) is the origin of `mask`."""
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        if not len(rows):
            return cls(top, left, np.zeros((0, 0), bool))
        pixels = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()
        return cls(top + int(rows[0]), left + int(columns[0]), pixels)

    def get_slices(self, top: int = 0, left: int = 0) -> tuple[slice, slice]:
        """Return the mask's rows and columns in an array whose origin is at (`top`, `left`)."""
        y, x = self.top - top, self.left - left
        return slice(y, y + self.pixels.shape[0]), slice(x, x + self.pixels.shape[1])

    def union(self, other: "BoxMask") -> "BoxMask":
        """Return the mask of the pixels that are in this mask or in `other`."""
        top, left = min(self.top, other.top), min(self.left, other.left)
        windows = [mask.get_slices(top, left) for mask in (self, other)]
        pixels = np.zeros([max(first.stop, second.stop) for first, second in zip(*windows)], bool)
        for window, mask in zip(windows, (self, other)):
            pixels[window] |= mask.pixels
        return BoxMask(top, left, pixels)

    def to_rle(self, height: int, width: int) -> RLE:
        """Return the mask as COCO's compressed RLE, for an image of `height` by `width` pixels."""
        columns, rows = np.diff(self.pixels.T, axis=1, prepend=False, append=False).nonzero()
        positions = (columns + self.left) * height + rows + self.top
        edges, edge_counts = np.unique(positions, return_counts=True)
        # Two edges coincide where a run continues in the next column.
        lengths = np.diff([0, *edges[edge_counts == 1], height * width])
        return compress_rle(dict(size=[height, width], counts=np.trim_zeros(lengths, "b").tolist()))
