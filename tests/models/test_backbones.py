"""Each family of timm networks as the backbone of an `ESNModel`, with tiny random weights."""

import shutil
from copy import deepcopy

import pytest
import timm
import torch
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional as F

from avalanche_esn_muc import ESNDERModel, ESNModel, ESNVPTModel, Preprocessing, TokenCache, load_model, save_model
from avalanche_esn_muc.esn.cached_encoder import CachedEncoder
from tests.support import assert_identical, make_benchmark, make_tiny_vit, train_strategy

TRANSFORMER = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}
SWIN = {"img_size": 32, "embed_dim": 12, "depths": (2, 1), "num_heads": (1, 2), "window_size": 4}
NETWORKS = {
    "convnext": ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 24)}),
    "resnet": ("test_resnet", {}),
    "mobilenet": ("mobilenetv3_small_050", {}),
    "swin": ("swin_tiny_patch4_window7_224", SWIN),
    "eva": ("eva02_tiny_patch14_224", TRANSFORMER),
    "dinov3": ("vit_small_patch16_dinov3", TRANSFORMER),
    "dinov2": ("vit_small_patch14_reg4_dinov2", TRANSFORMER),
    "siglip": ("vit_base_patch16_siglip_224", TRANSFORMER),
    "gap": ("vit_medium_patch16_gap_256", TRANSFORMER),
}
TRANSFORMER_BLOCK_COUNTS = {"swin": 3, "eva": 2, "dinov3": 2, "siglip": 2}


def make_network(family):
    architecture, arguments = NETWORKS[family]
    return timm.create_model(architecture, num_classes=0, **arguments).eval()


def compute_reference_tokens(family, network, images):
    if family == "dinov2":
        # A `VisionTransformer` gives the output of its last block.
        network.norm = torch.nn.Identity()
    features = network.forward_features(images)
    if family in ("eva", "dinov3", "dinov2"):
        return features
    if family in ("convnext", "resnet", "mobilenet"):
        features = features.permute(0, 2, 3, 1)
    tokens = features.reshape(len(images), -1, features.shape[-1])
    pooled_feature = tokens.mean(dim=1) if family == "mobilenet" else network(images)
    return torch.cat([pooled_feature[:, None], tokens], dim=1)


@pytest.mark.parametrize("family", NETWORKS)
def test_tokens_are_the_class_token_or_pooled_feature_and_the_feature_map(family):
    network, size = make_network(family), 32 if "img_size" in NETWORKS[family][1] else 64
    images = torch.randn(2, 3, size, size)
    tokens = ESNModel(network, image_size=size, precision="float32").eval().encode(images)
    expected = F.layer_norm(compute_reference_tokens(family, network, images), [network.num_features], eps=1e-6)
    torch.testing.assert_close(tokens.float(), expected, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["convnext", "swin", "eva", "siglip"])
def test_bfloat16_tokens_approximate_float32_tokens(family):
    network, images = make_network(family), torch.randn(2, 3, 32, 32)
    actual, expected = (
        ESNModel(network, image_size=32, precision=precision).eval().encode(images).float()
        for precision in ("bfloat16", "float32")
    )
    assert F.cosine_similarity(actual, expected, dim=2).min() > 0.99


@pytest.mark.parametrize("family", NETWORKS)
def test_resized_backbone_is_saved_and_loaded(family, tmp_path):
    model = ESNModel(make_network(family), image_size=(64, 32), adapters=family in TRANSFORMER_BLOCK_COUNTS)
    for adapter in model.encoder.adapters:
        adapter.up.weight.normal_()
    model.add_head([0, 1, 2])
    save_model(model.eval(), tmp_path)
    loaded = load_model(tmp_path)
    images = loaded.eval_transform(torch.rand(3, 9, 9))[None]
    assert images.shape == (1, 3, 64, 32) and loaded(images).equal(model(images))


@pytest.mark.parametrize("family", ["convnext", "swin", "dinov3", "gap"])
def test_esn_plus_learns_two_stages(family):
    model = ESNModel(make_network(family), image_size=32, precision="float32")
    resize = (lambda image: F.interpolate(image[None], 32)[0]), None
    benchmark = make_benchmark([[0, 1], [2, 3]], train=resize, eval=resize)
    train_strategy("esn-plus", benchmark, model)
    samples = [item for experience in benchmark.test_stream for item in experience.dataset.eval()]
    predictions = model.eval()(torch.stack([item[0] for item in samples])).argmax(dim=1)
    assert predictions.tolist() == [int(item[1]) for item in samples]


@pytest.mark.parametrize("family", TRANSFORMER_BLOCK_COUNTS)
def test_every_transformer_block_gets_an_adapter_that_receives_gradients(family):
    network, images = make_network(family), torch.randn(2, 3, 32, 32)
    plain_model = ESNModel(network, precision="float32").eval()
    expected = plain_model.encode(images)
    model = deepcopy(ESNModel(network, adapters=True, precision="float32").eval())
    assert len(model.encoder.adapters) == TRANSFORMER_BLOCK_COUNTS[family] and model.encode(images).equal(expected)
    model.encoder.adapters.requires_grad_(True)
    model.encode(images)[:, 0, 0].sum().backward()
    assert all(adapter.up.weight.grad.abs().max() > 0 for adapter in model.encoder.adapters)


def test_adapter_of_swin_adds_its_residual_without_changing_the_given_network():
    network, tokens = make_network("swin"), torch.randn(2, 8, 8, 12)
    model = ESNModel(network, adapters=True)
    adapter = model.encoder.adapters[0]
    adapter.up.weight.normal_()
    expected = network.layers[0].blocks[0](tokens) + adapter(tokens)
    torch.testing.assert_close(model.pretrained.layers[0].blocks[0](tokens), expected)


@pytest.mark.parametrize(
    ("family", "options", "expected_message"),
    [
        ("resnet", {"adapters": True}, "transformer blocks.*ResNet has none"),
        ("eva", {"prompts": 2}, "prompts require a timm VisionTransformer.*Eva"),
        ("dinov2", {"image_size": 36}, r"multiple of the backbone's patch size \(8, 8\), got \(36, 36\)"),
        ("convnext", {"image_size": 8}, r"ConvNeXt does not accept the image size \(8, 8\)"),
        ("resnet", {"image_size": 0}, "size must be a positive"),
        ("resnet", {"image_size": 8, "preprocessing": Preprocessing(size=(8, 8))}, "either image_size or"),
    ],
)
def test_unsupported_option_raises_value_error(family, options, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        ESNModel(make_network(family), **options)


def test_image_size_keeps_the_normalization_and_the_given_network():
    network = make_network("dinov2")
    model = ESNModel(network, image_size=16)
    assert (model.preprocessing.size, model.preprocessing.mean) == ((16, 16), (0.485, 0.456, 0.406))
    expected = resample_abs_pos_embed(network.pos_embed, [2, 2], num_prefix_tokens=0)
    assert model.pretrained.pos_embed.equal(expected) and network.patch_embed.img_size == (32, 32)


@pytest.mark.parametrize("model_class", [ESNModel, ESNVPTModel, ESNDERModel])
def test_named_backbone_is_resized_by_preprocessing_and_stored_by_name(model_class, backbone, tmp_path):
    model, images = model_class(backbone, preprocessing=Preprocessing(size=(16, 12))), torch.randn(2, 3, 16, 12)
    model.add_head([0, 1])
    save_model(model.eval(), tmp_path / "model")
    assert f'"{model.PRETRAINED}.'.encode() not in next(tmp_path.glob("model/*.safetensors")).read_bytes()
    network = timm.create_model(backbone, pretrained=True)
    for loaded in (load_model(tmp_path / "model"), load_model(tmp_path / "model", network)):
        assert loaded(images).equal(model(images))


@pytest.mark.parametrize("size", [(8, 8), (16, 16), (24, 12)])
def test_vit_with_dynamic_image_size_accepts_any_size(size):
    network = VisionTransformer(img_size=16, patch_size=4, embed_dim=32, depth=1, num_heads=2, dynamic_img_size=True)
    model = ESNModel(network, preprocessing=Preprocessing(size=(8, 8)), precision="float32").eval()
    images = torch.randn(2, 3, *size)
    torch.testing.assert_close(model.encode(images).float(), network.forward_features(images), atol=5e-3, rtol=0)


def test_token_cache_key_depends_on_image_size_and_pooling():
    resnet, vit = make_network("resnet"), make_tiny_vit(class_token=False, global_pool="avg")
    max_pooled_vit = deepcopy(vit)
    max_pooled_vit.global_pool = "max"
    models = [ESNModel(resnet, image_size=32), ESNModel(resnet, image_size=64), ESNModel(vit), ESNModel(max_pooled_vit)]
    fingerprints = [model.encoder.compute_fingerprint("float32") for model in models]
    assert len(set(fingerprints)) == 4
    assert ESNModel(resnet, image_size=32).encoder.compute_fingerprint("float32") == fingerprints[0]


def test_token_cache_serves_images_of_several_sizes():
    model = ESNModel(make_network("resnet"), image_size=32).eval()
    encoder = CachedEncoder(model, TokenCache())
    for images in [torch.randn(2, 3, 32, 32), torch.randn(2, 3, 64, 64)] * 2:
        assert encoder.encode(images, keep=True).equal(model.encode(images))


def test_local_checkpoint_loads_from_another_directory_and_is_named_if_missing(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ESNModel("local-dir:backbone")
    save_model(model, "model")
    monkeypatch.chdir(tmp_path / "model")
    assert_identical(load_model("."), model)
    shutil.rmtree(tmp_path / "backbone")
    with pytest.raises(ValueError, match="cannot load the backbone") as error:
        load_model(".")
    assert backbone in str(error.value)
