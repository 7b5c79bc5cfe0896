import pytest

from mmdeform.checkpoints.config_compatibility import find_model_differences
from mmdeform.config import read_config
from mmdeform.config.overrides import Overrides


@pytest.mark.parametrize(
    ("deform", "difference_count"),
    [
        (dict(modulated=False, deform_groups=1, kind="DeformConv"), 0),
        (dict(modulated=True, deform_groups=2), 2),
        (dict(kind="DCNv4", deform_groups=1), 2),
    ],
)
def test_only_non_default_deformation_settings_are_differences(deform, difference_count):
    configured, trained = (read_config("small/rfcn_dcn") for _ in range(2))
    trained.model.backbone.deform.update(deform)
    assert len(find_model_differences(configured, trained, Overrides())) == difference_count
