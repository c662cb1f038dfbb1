"""The preprocessing of the ESN authors' code."""

import pytest
import torch
from PIL import Image

from avalanche_esn_muc import Preprocessing


def test_center_crop_and_brightness_jitter():
    preprocessing = Preprocessing(size=(4, 4), mean=(0,), std=(1,), crop="resized", resize=8, brightness=0.25)
    bordered_image = Image.new("L", (16, 8))
    bordered_image.paste(255, (6, 2, 10, 6))
    assert preprocessing.eval_transform(bordered_image).equal(torch.ones(1, 4, 4))
    gray_image = Image.new("L", (8, 8), 100)
    levels = [255 * float(preprocessing.train_transform(gray_image).mean()) for _ in range(200)]
    assert (min(levels), max(levels)) == pytest.approx((75, 125), abs=2)
