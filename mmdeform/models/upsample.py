"""Learnable upsampling from a coarse feature grid to a fine feature grid."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .feature_grid import FeatureGrid


class BilinearUpsample(nn.ConvTranspose2d):
    """A depthwise transposed convolution that is initialized to bilinear interpolation.

    With `factor = coarse.stride / fine.stride`, the kernel size is `2·factor` if the coarse pixel
    centers lie between fine pixel centers (VGG), and `2·factor - 1` if the centers coincide
    (ResNet).
    """

    def __init__(self, channels: int, coarse: FeatureGrid, fine: FeatureGrid) -> None:
        factor, remainder = divmod(coarse.stride, fine.stride)
        shift = (coarse.center - fine.center) / fine.stride  # In pixels of the fine grid.
        if remainder or 2 * shift % 1:
            raise ValueError(
                f"the pixel centers of coarse={coarse} must lie on, or midway between, the pixel "
                f"centers of fine={fine}"
            )
        kernel_size = 2 * factor - (shift % 1 == 0)
        super().__init__(channels, channels, kernel_size, factor, groups=channels, bias=False)
        self.crop = round((kernel_size - 1) / 2 - shift)

    def reset_parameters(self) -> None:
        kernel_size, factor = self.kernel_size[0], self.stride[0]
        weights = 1 - (torch.arange(kernel_size) - (kernel_size - 1) / 2).abs() / factor
        with torch.no_grad():
            self.weight.copy_(weights[:, None] * weights)

    def upsample_to_size(self, scores: Tensor, size: tuple[int, ...]) -> Tensor:
        """Upsample `scores`, and crop the result to the fine grid of `size` (height, width).

        Replicate padding keeps the scores from decaying toward the border.
        """
        kernel_size, factor = self.kernel_size[0], self.stride[0]
        margin = max(0, -((self.crop + factor - kernel_size) // factor))
        start = self.crop + margin * factor
        bottom, right = (
            torch.sym_max(0, (start + output_size + factor - 1) // factor - margin - input_size)
            for output_size, input_size in zip(size, scores.shape[2:])
        )
        padded = pad(scores, (margin, right, margin, bottom), "replicate")  # type: ignore[arg-type]
        upsampled = self(padded)
        return upsampled[:, :, start : start + size[0], start : start + size[1]]
