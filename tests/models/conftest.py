import pytest

from avalanche_esn_muc.models import class_statistics


@pytest.fixture
def exact_statistics(monkeypatch):
    """Keep every component and every image, so that the statistics equal those of a plain calculation."""
    monkeypatch.setattr(class_statistics, "IMAGES_PER_COMPONENT", 1)
    monkeypatch.setattr(class_statistics, "MAX_LEVERAGE", 2)
