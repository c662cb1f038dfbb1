"""Saving and loading models."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from timm.models.vision_transformer import VisionTransformer

from avalanche_esn_muc import ESNModel, MUCModel, Preprocessing, load_model, save_model
from avalanche_esn_muc.utils.tensor_files import read_tensors, write_tensors
from tests.support import (
    METHODS,
    TINY_VIT,
    assert_identical,
    make_image,
    make_model,
    make_nc_benchmark,
    make_strategy,
    make_tiny_extractor,
    make_tiny_vit,
    train_strategy,
    write_backbone,
)

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "saved"
SMALL_INPUT = {"preprocessing": Preprocessing(size=(8, 8), mean=(0.4, 0.5, 0.6))}

MODEL_FACTORIES = {
    "vit": lambda: ESNModel(make_tiny_vit(reg_tokens=1, mlp_ratio=2.7), prompts=2, tokens_per_step=3),
    "bare vit": lambda: ESNModel(VisionTransformer(8, 2, embed_dim=12, depth=2, num_heads=3, num_classes=5)),
    "swiglu vit": lambda: ESNModel(timm.create_model("vit_giant_patch14_dinov2", **TINY_VIT)),
    "resnet32": lambda: MUCModel(side_classifiers=2, **SMALL_INPUT),
    "baseline": lambda: MUCModel(side_classifiers=0, **SMALL_INPUT),
    "timm extractor": lambda: MUCModel(timm.create_model("test_resnet", num_classes=0), 96, **SMALL_INPUT),
}


def add_two_heads(model):
    model.add_head([3, 1])
    model.add_head([0, 2, 6])
    return model.eval()


@pytest.mark.parametrize("kind", MODEL_FACTORIES)
def test_loaded_model_equals_saved_model(kind, tmp_path):
    model = add_two_heads(MODEL_FACTORIES[kind]())
    model.class_names = ["crème brûlée", *"bcdefg"]
    save_model(model, tmp_path)
    loaded, image = load_model(tmp_path), make_image("cat")
    assert_identical(loaded, model)
    assert loaded(loaded.eval_transform(image)[None]).equal(model(model.eval_transform(image)[None]))
    assert (loaded.class_names, loaded.preprocessing) == (model.class_names, model.preprocessing)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_custom_network_must_be_passed_to_load_model(tmp_path):
    model = train_strategy("muc-lwf").model
    save_model(model, tmp_path)
    with pytest.raises(ValueError, match="network=MyNet"):
        load_model(tmp_path)
    assert_identical(load_model(tmp_path, make_tiny_extractor()), model)


def test_pretrained_backbone_is_stored_by_name_and_verified(backbone, tmp_path):
    model, model_directory = add_two_heads(ESNModel(backbone)), tmp_path / "model"
    save_model(model, model_directory)
    assert b"encoder.vit" not in next(model_directory.glob("*.safetensors")).read_bytes()
    assert_identical(load_model(model_directory), model)
    write_backbone(tmp_path / "backbone", seed=1)
    with pytest.raises(ValueError, match="differ from those that the model was trained on"):
        load_model(model_directory)


def test_modified_pretrained_backbone_is_stored_with_its_weights(backbone, tmp_path):
    model = add_two_heads(ESNModel(backbone))
    model.encoder.vit.cls_token.data += 1
    save_model(model, tmp_path / "model")
    assert_identical(load_model(tmp_path / "model"), model)


@pytest.mark.parametrize("method", ["esn", "esn-plus", "muc-lwf", "muc-plus"])
def test_training_after_load_matches_uninterrupted_training(method, tmp_path):
    benchmark, strategy = make_nc_benchmark(), make_strategy(method)
    strategy.train(benchmark.train_stream[0])
    save_model(strategy.model, tmp_path)
    model = load_model(tmp_path, None if method.startswith("esn") else make_tiny_extractor())
    make_strategy(method, model).train(benchmark.train_stream[1])
    assert_identical(model, train_strategy(method).model)


def test_overwriting_a_model_is_atomic(tmp_path, monkeypatch):
    old_model, new_model = add_two_heads(make_model("esn")), train_strategy("esn").model
    save_model(old_model, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("avalanche_esn_muc.serialization.saved_models.write_json", lambda *_: 1 / 0)
        save_model(new_model, tmp_path)
    assert_identical(load_model(tmp_path), old_model)
    save_model(new_model, tmp_path)
    assert_identical(load_model(tmp_path), new_model)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("pattern", "modify_content", "expected_message"),
    [
        ("*.safetensors", lambda data: data[:-9], "corrupt"),
        ("*.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("*.json", lambda data: data[:40], "corrupt"),
        ("*.json", lambda data: data.replace(b'"kind"', b'"sort"'), "corrupt"),
        ("*.json", lambda data: data.replace(b'"mean"', b'"average"'), "corrupt"),
        ("*.json", lambda data: data.replace(b'"esn"', b'"unknown"'), "corrupt"),
        ("*.json", lambda data: data.replace(b'"format_version": 2', b'"format_version": 99'), "upgrade"),
    ],
)
def test_corrupt_or_newer_file_raises_error_with_its_name(tmp_path, pattern, modify_content, expected_message):
    save_model(add_two_heads(make_model("esn")), tmp_path)
    path = next(tmp_path.glob(pattern))
    path.write_bytes(modify_content(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name}.*{expected_message}"):
        load_model(tmp_path)


@pytest.mark.parametrize("method", METHODS)
def test_trained_model_supports_torch_export(method):
    model, images = train_strategy(method, make_nc_benchmark(6, 3)).model.eval(), torch.randn(7, 3, 8, 8)
    exported = torch.export.export(model, (images[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.testing.assert_close(exported.module()(images), model(images))


@pytest.mark.parametrize("kind", ["esn", "esn-plus", "muc", "muc-plus"])
def test_format_1_model_loads_and_gives_its_recorded_scores(kind):
    model_directory = FIXTURE_DIRECTORY / f"{kind}-format-1"
    model = load_model(model_directory, None if kind.startswith("esn") else make_tiny_extractor())
    scores = model(torch.stack([model.eval_transform(make_image(name)) for name in model.class_names]))
    expected = torch.tensor(json.loads((model_directory / "scores.json").read_text()))
    # A readout's scores exceed 100, so they need a relative tolerance.
    torch.testing.assert_close(scores, expected, atol=5e-3, rtol=1e-3 if kind.endswith("plus") else 0)


@pytest.mark.parametrize("kind", [*MODEL_FACTORIES, "pretrained"])
def test_saving_and_loading_do_not_advance_the_global_generator(kind, backbone, tmp_path):
    model = add_two_heads(ESNModel(backbone) if kind == "pretrained" else MODEL_FACTORIES[kind]())
    expected_state = torch.get_rng_state()
    save_model(model, tmp_path / "model")
    load_model(tmp_path / "model")
    assert torch.get_rng_state().equal(expected_state)


def read_config(model_directory):
    return json.loads((model_directory / "model.json").read_text())


def update_config(model_directory, **values):
    (model_directory / "model.json").write_text(json.dumps(read_config(model_directory) | values))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_model_json_has_the_keys_of_format_2(tmp_path):
    save_model(make_model("muc-plus"), tmp_path)
    actual, format_1 = read_config(tmp_path), read_config(FIXTURE_DIRECTORY / "muc-plus-format-1")
    assert (actual["format_version"], actual.keys()) == (2, format_1.keys() | {"image_size", "class_name_count"})
    assert actual["settings"].keys() == format_1["settings"].keys()


@pytest.mark.parametrize("kind", ["esn", "esn-plus"])
def test_format_1_model_is_unchanged_by_saving_it_as_format_2(kind, tmp_path):
    model, images = load_model(FIXTURE_DIRECTORY / f"{kind}-format-1"), torch.randn(5, 3, 8, 8)
    save_model(model, tmp_path)
    assert load_model(tmp_path)(images).equal(model(images))


def test_format_1_vit_without_class_token_keeps_its_tokens(tmp_path):
    fixture_directory, images = FIXTURE_DIRECTORY / "esn-plus-format-1", torch.randn(2, 3, 8, 8)
    model_directory = shutil.copytree(fixture_directory, tmp_path / "format-1")
    config = read_config(model_directory)
    vit = make_tiny_vit(class_token=False, global_pool="avg").eval()
    state, _ = read_tensors(model_directory / config["weights"])
    state = {name: value for name, value in state.items() if not name.startswith("encoder.vit.")}
    write_tensors(model_directory / config["weights"], state | vit.state_dict(prefix="encoder.vit."))
    network = config["network"] | {"class_token": False, "global_pool": "avg"}
    update_config(model_directory, network=network, precision="float32")
    save_model(load_model(model_directory), tmp_path / "format-2")
    expected = torch.nn.functional.layer_norm(vit.forward_features(images), [24], eps=1e-6).half()
    for directory in (model_directory, tmp_path / "format-2"):
        assert load_model(directory).encode(images).equal(expected)


def test_format_1_backbone_keeps_its_resolution_if_preprocessing_has_another(tmp_path):
    model_directory = shutil.copytree(FIXTURE_DIRECTORY / "esn-format-1", tmp_path / "format-1")
    update_config(model_directory, preprocessing=read_config(model_directory)["preprocessing"] | {"size": [16, 16]})
    save_model(load_model(model_directory), tmp_path / "format-2")
    assert_identical(load_model(tmp_path / "format-2"), load_model(FIXTURE_DIRECTORY / "esn-format-1"))


def test_network_arguments_in_model_json_cannot_load_other_files(tmp_path):
    model = add_two_heads(make_model("esn"))
    save_model(model, tmp_path)
    network = read_config(tmp_path)["network"]
    network["arguments"]["checkpoint_path"] = str(tmp_path / "missing.pth")
    update_config(tmp_path, network=network)
    assert_identical(load_model(tmp_path), model)


@pytest.mark.parametrize(
    "content", ['{"format": "layers-model"}', '{"format_version": 1, "weights": "a.bin"}', '{"weights": [1]}', "[]", ""]
)
def test_saving_does_not_overwrite_model_json_of_another_program(content, tmp_path):
    (tmp_path / "model.json").write_text(content)
    with pytest.raises(ValueError, match="not written by save_model"):
        save_model(make_model("esn"), tmp_path)
    assert read_files(tmp_path) == {"model.json": content.encode()}


def test_saving_does_not_overwrite_a_newer_format(tmp_path):
    save_model(make_model("esn"), tmp_path)
    update_config(tmp_path, format_version=99)
    with pytest.raises(ValueError, match="upgrade"):
        save_model(make_model("esn"), tmp_path)


def test_saving_does_not_replace_the_weights_of_a_finished_run(tmp_path):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "run-format-1", tmp_path / "run")
    expected_files, model = read_files(run_directory), load_model(run_directory, make_tiny_extractor())
    model.heads[0].main.bias.data += 1
    with pytest.raises(ValueError, match=r"finished run.*results\.json"):
        save_model(model, run_directory)
    assert read_files(run_directory) == expected_files


def test_saving_with_too_few_class_names_raises_value_error(tmp_path):
    model = add_two_heads(make_model("esn"))
    model.class_names = list("abcdef")
    with pytest.raises(ValueError, match="6 names, but the weights have class ids up to 6"):
        save_model(model, tmp_path)
    assert read_files(tmp_path) == {}


@pytest.mark.parametrize("class_names", ["bcdefghi", "abcdefghij"])
def test_loading_detects_a_deleted_or_inserted_class_name(class_names, tmp_path):
    model = add_two_heads(make_model("esn"))
    model.class_names = list("abcdefghi")
    save_model(model, tmp_path)
    assert load_model(tmp_path).class_names == model.class_names
    update_config(tmp_path, class_names=list(class_names))
    with pytest.raises(ValueError, match=f"class_names has {len(class_names)} names, but was saved with 9"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("stored_names", "expected_names"),
    [(["ant", "bee"], ["ant", "bee", "2", "3"]), (["3", "7"], ["3", "7", "2", "class 3"])],
)
def test_format_1_with_too_few_class_names_loads_and_saves(stored_names, expected_names, tmp_path):
    model_directory = shutil.copytree(FIXTURE_DIRECTORY / "esn-format-1", tmp_path / "model")
    update_config(model_directory, class_names=stored_names)
    with pytest.warns(UserWarning, match="2 names for 4 class ids"):
        save_model(load_model(model_directory), tmp_path / "copy")
    assert load_model(tmp_path / "copy").class_names == expected_names


def test_format_1_run_with_a_deleted_class_name_raises_value_error(tmp_path, small_resnet):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "run-format-1", tmp_path / "run")
    deleted_name, *other_names = read_config(run_directory)["class_names"]
    update_config(run_directory, class_names=other_names)
    with pytest.raises(ValueError, match=rf"restore the deleted names \['{deleted_name}'\]"):
        load_model(run_directory)


def test_saving_an_unregistered_model_raises_type_error(tmp_path):
    with pytest.raises(TypeError, match=r"ESNModel.*MUCModel, got Sequential"):
        save_model(make_tiny_extractor(), tmp_path)
