"""The tensor names and settings keys of saved models. A change here is a change of the file format."""

import pytest

from avalanche_esn_muc import ESNDERModel, ESNVPTModel
from tests.support import make_model, make_tiny_vit, train_strategy


def list_names(prefix, tensors="", layers=""):
    layer_names = [f"{layer}.{name}" for layer in layers.split() for name in ("weight", "bias")]
    return {prefix + name for name in (*tensors.split(), *layer_names)}


READOUT_NAMES = list_names(
    "readout.",
    "weight bias head_weight head_centering class_ids counts means components residual_scatter inverse_temperature "
    "known_threshold calibrated_class_ids held_out_counts temperature_losses known_quantiles",
)
ESN_NAMES = (
    list_names("encoder.", "prompts adapters.0.down.weight adapters.0.up.weight")
    | list_names("heads.0.", "classes temperature token k.weight", "norm1 norm2 q v proj mlp.0 mlp.2 classifier")
    | list_names("readout.", "centre projection")
    | READOUT_NAMES
)
MUC_NAMES = (
    list_names("heads.0.", "classes side_weight side_bias", "main")
    | list_names("readout.", "grand_mean")
    | READOUT_NAMES
)
BRANCH_NAMES = list_names("heads.0.", "classes temperature own", "classifier")
FORMATS = {
    "esn": (
        "esn-plus",
        lambda: make_model("esn", adapters=True),
        ESN_NAMES | {"encoder.vit"},
        ["adapters", "prompts", "train_prompts", "tokens_per_step", "share_block"],
    ),
    "vpt": ("esn", lambda: ESNVPTModel(make_tiny_vit()), BRANCH_NAMES | {"backbone"}, ["prompts"]),
    "der": ("esn", lambda: ESNDERModel(make_tiny_vit()), BRANCH_NAMES | {"backbone"}, []),
    "muc": ("muc-plus", lambda: make_model("muc-plus"), MUC_NAMES | {"extractor"}, ["feature_dim", "side_classifiers"]),
}
# The names below these prefixes are defined by timm or by the user.
NETWORK_PREFIXES = ("encoder.vit", "backbone", "extractor", "heads.0.own")


@pytest.mark.parametrize("kind", FORMATS)
def test_tensor_names_and_settings_keys_match_file_format(kind):
    method, create_model, expected_names, expected_keys = FORMATS[kind]
    model = train_strategy(method, model=create_model(), train_epochs=1).model
    names = {
        next((prefix for prefix in NETWORK_PREFIXES if name.startswith(f"{prefix}.")), name)
        for name in model.state_dict()
        if not name.startswith("heads.1.")
    }
    assert names == expected_names
    assert list(model.settings) == expected_keys
