import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures.bbox import HorizontalBoxes

from mmdeform.datasets import ScaleJitter


@given(seed=st.integers(0, 999))
def test_scale_jitter_keeps_boxes_aligned_with_objects(seed):
    np.random.seed(seed)
    image = np.zeros((60, 80, 3), np.uint8)
    image[20:40, 30:60] = 255
    boxes = HorizontalBoxes(torch.tensor([[30.0, 20, 60, 40]]))
    result = ScaleJitter()(dict(img=image, gt_bboxes=boxes))
    rows, columns = np.nonzero(result["img"][..., 0] > 127)
    expected_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert result["gt_bboxes"].tensor[0].tolist() == pytest.approx(expected_box, abs=0.6)
    assert result["img"].shape[0] <= 60 and result["img"].shape[1] <= 80
