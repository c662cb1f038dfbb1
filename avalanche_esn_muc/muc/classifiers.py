"""Conversion of an ordinary classifier to a feature extractor that shares its parameters."""

from collections.abc import Collection
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from avalanche.models import IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
from avalanche.models.cosine_layer import CosineLinear, SplitCosineLinear
from torch import Tensor, nn

from avalanche_esn_muc.models.staged_model import eval_mode

OUTPUT_LAYER_TYPES = (nn.Linear, nn.Conv2d, IncrementalClassifier, MultiHeadClassifier, CosineLinear, SplitCosineLinear)
CLASSIFIER_LIBRARIES = ("avalanche", "pytorchcv", "torchvision")
TRUNCATED_PREFIX = "truncated_classifier."


class _OutputLayerReached(Exception):
    """Carries the input of the output layer out of a classifier's `forward`."""


class _Exit(nn.Module):
    def forward(self, features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        raise _OutputLayerReached(features)


class TruncatedClassifier(nn.Module):
    """A classifier whose forward pass ends at the input of its output layer.

    An `nn.Identity` in place of that layer would still run the code after it, such as a softmax, on the features.
    """

    def __init__(self, classifier: nn.Module, layer_name: str) -> None:
        super().__init__()
        self.is_convolutional = isinstance(classifier.get_submodule(layer_name), nn.Conv2d)
        self.truncated_classifier = _copy_containers(classifier)
        self.truncated_classifier.set_submodule(layer_name, _Exit())

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` to shape [batch_size, feature_dim]. The input of a convolutional output layer is pooled."""
        try:
            _run_network(self.truncated_classifier, images)
        except _OutputLayerReached as reached:
            features: Tensor = reached.args[0]
            return features.mean(dim=(2, 3)) if self.is_convolutional else features
        raise RuntimeError(f"{type(self.truncated_classifier).__name__}.forward did not call its output layer")


def _run_network(network: nn.Module, images: Tensor) -> Any:
    return network(images, 0) if isinstance(network, MultiTaskModule) else network(images)


def _copy_containers(network: nn.Module) -> nn.Module:
    """Copy the modules that have children, so that a layer can be replaced. Leaves and tensors are shared."""
    leaves = [module for module in network.modules() if not any(True for _ in module.children())]
    return deepcopy(network, {id(item): item for item in (*leaves, *network.parameters(), *network.buffers())})


def _list_candidate_layers(network: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in network.named_modules() if name and isinstance(layer, OUTPUT_LAYER_TYPES)}


@torch.no_grad()
def find_output_layer(network: nn.Module, images: Tensor, feature_dim: int) -> str | None:
    """Return the name of the layer that computes the logits of `network`, or None if `network` returns features.

    Args:
        network: A classifier or a feature extractor.
        images: A batch on the device of `network`.
        feature_dim: The feature size that the user stated, or 0. If the output has that size, the last layer of a
            custom network is an embedding, unless it is named `classifier`.
    """
    calls: list[tuple[str, Tensor]] = []

    def record_call(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        # An activation may modify the output in place.
        calls[:] = [(name, output.clone())]

    layers = _list_candidate_layers(network)
    handles = [layer.register_forward_hook(partial(record_call, name)) for name, layer in layers.items()]
    try:
        with eval_mode(network):
            output = _run_network(network, images)
    finally:
        for handle in handles:
            handle.remove()
    is_timm_model = hasattr(network, "reset_classifier")
    if not calls or (is_timm_model and not network.num_classes):
        return None
    ((name, logits),) = calls
    if is_timm_model or not isinstance(output, Tensor):
        return name
    if logits.shape[1:2] != output.shape[1:]:
        return None
    if "classifier" in name.split("."):
        return name
    if output.shape[1] == feature_dim and type(network).__module__.split(".")[0] not in CLASSIFIER_LIBRARIES:
        return None
    logits = logits.flatten(1)
    activations = logits, logits.softmax(dim=1), logits.log_softmax(dim=1), logits.sigmoid()
    return name if any(each.shape == output.shape and each.allclose(output) for each in activations) else None


def find_removed_layer(network: nn.Module, state_names: Collection[str]) -> str | None:
    """Return the name of the output layer that was removed from `network` when `state_names` were saved, if any."""
    names = {name.removeprefix(TRUNCATED_PREFIX) for name in state_names}
    if names != set(state_names) or hasattr(network, "reset_classifier"):
        for layer_name in _list_candidate_layers(network):
            if not any(name.startswith(f"{layer_name}.") for name in names):
                return layer_name
    return None


def remove_output_layer(classifier: nn.Module, layer_name: str) -> nn.Module:
    """Return an extractor that shares the parameters of `classifier`, which is not modified, up to `layer_name`."""
    if not hasattr(classifier, "reset_classifier"):
        return TruncatedClassifier(classifier, layer_name)
    # A timm model remains one, so that a saved model can rebuild it by name.
    extractor: Any = _copy_containers(classifier)
    extractor.reset_classifier(0)
    module: nn.Module = extractor
    return module
