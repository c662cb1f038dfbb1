"""Batched resizing against Pillow."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_esn_muc.data.resampling import FILTERS, resize_crops


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("seed", range(10))
def test_enlarged_crops_equal_those_of_pillow(interpolation, seed):
    generator = random.Random(seed)
    height, width = generator.randint(1, 40), generator.randint(1, 40)
    size = generator.randint(height, 230), generator.randint(width, 230)
    pixels = np.random.default_rng(seed).integers(0, 256, (4, height, width, 3), dtype=np.uint8)
    boxes, expected = [], []
    for image in pixels:
        top, left = generator.randrange(height), generator.randrange(width)
        bottom, right = generator.randint(top + 1, height), generator.randint(left + 1, width)
        boxes.append([top, left, bottom - top, right - left])
        crop = Image.fromarray(image).crop((left, top, right, bottom))
        expected.append(np.asarray(crop.resize(size[::-1], Image.Resampling[interpolation.upper()])))
    actual = resize_crops(torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(boxes), size, interpolation)
    np.testing.assert_array_equal(actual.permute(0, 2, 3, 1), expected)
