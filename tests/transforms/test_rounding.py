"""The rounding rules on which loaders differ when they resize and crop the centre."""

import numpy as np
import pytest

from anyloader import transforms as T


@pytest.mark.parametrize(("rounding", "width"), [("floor", 298), ("round", 299), ("ceil", 299)])
def test_resize_rounds_the_long_side(rounding, width):
    image = np.zeros((480, 640, 3), np.uint8)
    assert T.Resize(224, rounding=rounding)(image).shape == (224, width, 3)


@pytest.mark.parametrize(
    ("rounding", "offsets"), [("round", [36, 38]), ("floor", [36, 37]), ("ceil", [37, 38])]
)
def test_center_crop_rounds_its_offset(rounding, offsets):
    for margin, offset in zip((73, 75), offsets, strict=True):
        columns = np.tile(np.arange(4 + margin, dtype=np.uint8), (4, 1))
        crop = T.CenterCrop(4, rounding=rounding)
        assert crop(columns)[0, 0] == crop(columns.T)[0, 0] == offset


def test_an_unknown_rounding_is_refused():
    with pytest.raises(ValueError, match="rounding"):
        T.CenterCrop(4, rounding="up")
