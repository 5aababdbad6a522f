import io

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from fedbeam.core.errors import InputError
from fedbeam.core.models.features import images
from tests.core.models.features.helpers import dense, encode, fit

PIXELS = np.arange(0, 240, 10, np.uint8).reshape(2, 4, 3)
RULE = {"columns": "x", "method": "image"}


def saved(pixels, kind="PNG"):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def test_files_and_raw_bytes_give_the_pixels_and_damage_fails_its_row(tmp_path):
    cells = [saved(PIXELS), PIXELS.tobytes(), saved(PIXELS)[:45], None]
    table = {"x": cells, "y": [0] * 4}
    encoder = fit(tmp_path, table, dense((2, 4, 3)), encode=RULE | {"divide_by": 255})
    inputs, _, causes = encode(encoder, table)
    assert_allclose(inputs[:2], [PIXELS / 255] * 2, rtol=1e-6)
    assert causes == dict.fromkeys([2, 3], "column 'x' holds no image that can be decoded")


def test_an_image_takes_the_size_and_channels_of_the_input(tmp_path):
    colour, deep = np.full((9, 5, 3), 100, np.uint8), np.full((3, 3), 100 << 8, np.uint16)
    table = {"x": [saved(colour, "JPEG"), saved(deep)], "y": [0, 1]}
    inputs, _, _ = encode(fit(tmp_path, table, dense((2, 4)), encode=RULE), table)
    assert_array_equal(inputs, np.full((2, 2, 4), 100))


@pytest.mark.parametrize(
    ("cell", "shape", "rule", "message"),
    [
        (saved(PIXELS), (2, 4, 3), None, "images need a `method`"),
        (saved(PIXELS), (24,), RULE, "needs an input to itself, of shape"),
        ([1, 2], (1, 2), RULE, "numbers need no `method`"),
        ("photos/1.png", (2, 4), RULE, "holds no image"),
    ],
    ids=["no method", "flat input", "numbers", "a path"],
)
def test_a_mistake_with_images_is_named(tmp_path, cell, shape, rule, message):
    with pytest.raises(InputError, match=message):
        fit(tmp_path, {"x": [cell], "y": [0]}, dense(shape), encode=rule)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, np.fliplr), (3, lambda x: np.rot90(x, 2)), (6, np.rot90)]
)
def test_an_image_is_turned_as_its_exif_says(form, orientation, stored):
    upright = np.zeros((16, 32), np.uint8)
    upright[:8, :8] = 255
    tags, file = Image.Exif(), io.BytesIO()
    tags[274] = orientation
    Image.fromarray(stored(upright).copy()).save(file, form, exif=tags, quality=100)
    found, bad = images.pixels(pa.chunked_array([[file.getvalue()]]), (16, 32, 1))
    assert not len(bad)
    np.testing.assert_allclose(found.reshape(16, 32), upright, atol=20)
