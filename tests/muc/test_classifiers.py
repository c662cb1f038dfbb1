"""Ordinary classifiers as the model of a MUC strategy."""

import warnings
from copy import deepcopy

import pytest
import timm
import torch
import torchvision
from avalanche import models
from torch import nn
from torch.optim import SGD

from avalanche_esn_muc import MUCMAS, MUCLwF, MUCModel, MUCPlus, load_model, save_model
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from tests.support import (
    load_images_and_labels,
    make_nc_benchmark,
    make_ood_images,
    make_strategy,
    make_tiny_extractor,
    train_strategy,
)


class OutputLayerFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(12, 4), nn.Linear(192, 12)

    def forward(self, images):
        return self.last(self.first(images.flatten(1)).relu()).log_softmax(dim=1)


def make_mlp():
    return models.SimpleMLP(10, 192, 12, drop_rate=0)


def make_small_timm_model():
    return timm.create_model("test_resnet", num_classes=4)


# Each entry is a factory, the name of the output layer, and the image size.
CLASSIFIERS = {
    "SimpleMLP": (make_mlp, "classifier", 8),
    "SimpleCNN": (models.SimpleCNN, "classifier.0", 32),
    "SlimResNet18": (lambda: models.SlimResNet18(10, nf=2), "linear", 32),
    "MTSimpleMLP": (lambda: models.MTSimpleMLP(192, 12), "classifier", 8),
    "as_multitask": (lambda: models.as_multitask(make_mlp(), "classifier"), "classifier", 8),
    "torchvision": (torchvision.models.shufflenet_v2_x0_5, "fc", 32),
    "convolutional output": (torchvision.models.squeezenet1_1, "classifier.1", 32),
    "timm": (make_small_timm_model, "fc", 32),
    "Sequential": (lambda: nn.Sequential(*make_tiny_extractor(), nn.Linear(16, 4), nn.Softmax(1)), "5", 8),
    "output layer first": (OutputLayerFirst, "last", 8),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_features_are_input_of_output_layer(name):
    create_classifier, layer_name, size = CLASSIFIERS[name]
    classifier, images, inputs = create_classifier().eval(), torch.randn(2, 3, size, size), []
    structure, model = repr(classifier), MUCModel(classifier, precision="float32").eval()
    features = model.encode(images)
    classifier.get_submodule(layer_name).register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    classifier(images, 0) if isinstance(classifier, models.MultiTaskModule) else classifier(images)
    torch.testing.assert_close(features, inputs[0].reshape(2, model.feature_dim, -1).mean(dim=2))
    assert set(model.parameters()) <= set(classifier.parameters()) and repr(classifier) == structure


@pytest.mark.parametrize(
    ("create_network", "stated_dim", "expected_dim"),
    [
        (make_mlp, 10, 12),
        (make_mlp, 12, 12),
        (make_tiny_extractor, None, 16),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 6), nn.ReLU(inplace=True)), None, 6),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 6)), 6, 6),
        (lambda: timm.create_model("test_resnet", num_classes=0), None, 96),
    ],
)
def test_logits_are_never_features_and_extractors_stay_whole(create_network, stated_dim, expected_dim):
    model = MUCModel(create_network(), stated_dim).eval()
    assert model.encode(torch.randn(2, 3, 8, 8)).shape == (2, expected_dim)


@pytest.mark.parametrize("strategy_class", [MUCLwF, MUCMAS, MUCPlus])
def test_positional_arguments_train_users_classifier_with_users_optimizer(strategy_class):
    classifier, benchmark = make_mlp(), make_nc_benchmark()
    groups = [{"params": classifier.features.parameters()}, {"params": classifier.classifier.parameters(), "lr": 0.2}]
    optimizer, initial_weight = SGD(groups, 0.1), classifier.features[0].weight.clone()
    options = {"ood_data": make_ood_images(), "side_epochs": 1, "train_epochs": 2, "device": "cpu"}
    with warnings.catch_warnings(action="error"):
        strategy = strategy_class(
            classifier, optimizer, nn.CrossEntropyLoss(), evaluator=create_silent_evaluator, **options
        )
    strategy.model.precision = "float32"
    strategy.train(benchmark.train_stream)
    images = load_images_and_labels(benchmark.test_stream[0])[0]
    assert not classifier.features[0].weight.equal(initial_weight)
    assert set(strategy.model.heads.parameters()) < set(optimizer.param_groups[1]["params"])
    torch.testing.assert_close(classifier(images)[:, :4], strategy.model.eval().predict(images).logits.flatten(1))
    assert classifier(images).argmax(dim=1).max() < 4


def test_classifier_without_ood_data_warns_and_has_no_side_classifiers():
    with pytest.warns(UserWarning, match="no side classifiers"):
        assert MUCLwF(make_mlp()).model.side_classifiers == 0
    with pytest.raises(TypeError, match="positional arguments"):
        MUCLwF(make_mlp(), None, None, 32)


@pytest.mark.parametrize("method", ["muc-mas", "muc-plus"])
@pytest.mark.parametrize("create_classifier", [make_mlp, OutputLayerFirst, make_small_timm_model])
def test_wrapped_classifier_is_saved_and_loaded(method, create_classifier, tmp_path):
    model, images = train_strategy(method, model=create_classifier(), train_epochs=1).model.eval(), make_ood_images()
    save_model(model, tmp_path)
    new_model = make_strategy(method, create_classifier()).model.eval()
    new_model.load_state_dict(model.state_dict())
    copies = [load_model(tmp_path, network=create_classifier()), new_model, deepcopy(model)]
    for each in copies + ([load_model(tmp_path)] if create_classifier is make_small_timm_model else []):
        torch.testing.assert_close(each(images), model(images))


def test_saved_model_whose_extractor_includes_output_layer_loads_unchanged():
    classifier, images = make_mlp(), make_ood_images()
    state = {f"extractor.{name}": value for name, value in classifier.state_dict().items()}
    state |= MUCModel(nn.Identity(), 10).create_head([0, 1]).state_dict(prefix="heads.0.")
    model = MUCModel(make_mlp(), 10, precision="float32").eval()
    model.load_state_dict(state)
    torch.testing.assert_close(model.encode(images), classifier(images))
