import mmcv.ops
import pytest
import torch
from torch.testing import assert_close

from mmdeform.nn import MultiScaleDeformableAttention


@pytest.mark.parametrize("coordinate_count", [2, 4])
def test_initialization_and_output_match_mmcv(coordinate_count):
    layer = MultiScaleDeformableAttention(24, 2, 6, 3)
    reference = mmcv.ops.MultiScaleDeformableAttention(24, 6, 2, 3, dropout=0, batch_first=True)
    assert_close(layer.sampling_offsets.state_dict(), reference.sampling_offsets.state_dict())
    for parameter in reference.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    layer.load_state_dict(reference.state_dict())
    query, value, padding = torch.randn(2, 5, 24), torch.randn(2, 47, 24), torch.rand(2, 47) < 0.2
    points, shapes = torch.rand(2, 5, 2, coordinate_count), torch.tensor([[5, 7], [3, 4]])
    expected = reference(
        query,
        value=value,
        identity=torch.zeros(()),
        key_padding_mask=padding,
        reference_points=points,
        spatial_shapes=shapes,
    )
    assert_close(layer(query, points, value, shapes, None, padding), expected)
    unbatched = layer(query[1], points[1], value[1], shapes.tolist(), None, padding[1])
    assert_close(unbatched, expected[1])


def test_shape_errors_name_the_argument():
    layer, query = MultiScaleDeformableAttention(8, 2, 2), torch.zeros(2, 2, 8)
    value = torch.zeros(2, 5, 8)
    with pytest.raises(ValueError, match=r"reference_points must be .* got \[2, 2, 2\]"):
        layer(query, torch.zeros(2, 2, 2), value, [(2, 2), (1, 1)])
    with pytest.raises(ValueError, match="n_levels=2 rows, got 1"):
        layer(query, torch.zeros(2, 2, 1, 2), value, [(1, 5)])
