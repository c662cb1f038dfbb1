import os

import pytest
import torch

from avalanche_esn_muc import RidgePlugin
from tests.support import make_tiny_extractor, write_backbone, write_image_directory

# The workers inherit this, so their module-level fixtures and BLAS libraries do not compete for the cores either.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def seeded_and_single_threaded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def photos(tmp_path):
    """An image directory with four classes, and train and test splits."""
    return write_image_directory(tmp_path / "photos", ["ant", "bee", "cat", "dog"])


@pytest.fixture
def backbone(tmp_path):
    """The timm name of a tiny pretrained ViT."""
    return write_backbone(tmp_path / "backbone")


@pytest.fixture
def small_resnet(monkeypatch):
    """Speed up `MUCModel()` by replacing ResNet-32 with a two-layer network."""
    monkeypatch.setattr("avalanche_esn_muc.muc.model.create_resnet32_extractor", make_tiny_extractor)
    monkeypatch.setattr("avalanche_esn_muc.muc.model.RESNET32_FEATURES", 16)


@pytest.fixture
def small_ridge(monkeypatch):
    """Speed up `ESNPlus()` by using 32 random features."""
    monkeypatch.setattr("avalanche_esn_muc.esn.plus.RidgePlugin", lambda _: RidgePlugin(32))
