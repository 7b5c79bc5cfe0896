import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmdeform.datasets.holdout import (
    DEFAULT_HOLDOUT_FRACTION,
    choose_holdout_fraction,
    compute_holdout_mask,
)


@given(names=st.sets(st.text("abc/123", min_size=1, max_size=8), min_size=3, max_size=60))
def test_holdout_assignment_is_independent_of_other_images(names):
    names = [f"{name}x.jpg" for name in sorted(names)]
    fraction = choose_holdout_fraction(names)
    mask = compute_holdout_mask(names, fraction)
    assert any(mask) and not all(mask)
    assert compute_holdout_mask([*names[1:], "new.jpg"], fraction)[:-1] == mask[1:]


def test_holdout_has_default_fraction_and_groups_augmented_copies():
    mask = compute_holdout_mask(
        [f"{n}_jpg.rf.{copy}.jpg" for n in range(2000) for copy in "ab"], DEFAULT_HOLDOUT_FRACTION
    )
    assert mask[::2] == mask[1::2] and 0.17 < np.mean(mask) < 0.23
