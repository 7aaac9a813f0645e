"""The photos that the tests of packing share."""

import pytest
from PIL import Image

from tests.helpers import encode, picture
from tests.media.test_images import oriented


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("pack") / "photos"
    for i in range(16):
        (folder := root / "abc"[i % 3]).mkdir(parents=True, exist_ok=True)
        options = {"subsampling": i % 3, "progressive": i == 4, "exif": oriented(i % 8 + 1)}
        (folder / f"{i}.jpg").write_bytes(encode(picture(300, 384, i), quality=97, **options))
    (root / "a/png.jpg").write_bytes(encode(picture(90, 70), "PNG"))
    (root / "b/cmyk.jpg").write_bytes(encode(Image.fromarray(picture(90, 70)).convert("CMYK")))
    return root
