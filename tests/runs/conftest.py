import pytest

from avalanche_esn_muc.registry import METHODS
from avalanche_esn_muc.runs.config import RunConfig


@pytest.fixture
def make_config(photos, backbone, small_resnet, small_ridge):
    """Return a factory of configs with two stages of two epochs, on tiny networks."""

    def create_config(method, **overrides):
        fields = {"data": photos, "ood": photos / "test", "experiences": 2, "epochs": 2}
        fields |= {"backbone": backbone} if METHODS[method].uses_backbone else {"strategy_settings": {"side_epochs": 2}}
        return RunConfig(method=method, **fields | overrides)

    return create_config
