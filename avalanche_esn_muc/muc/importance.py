"""The importance of each extractor parameter for each classifier (MUC, Eq. 6 to 11)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap

from avalanche_esn_muc.muc.layer_gradients import compute_summed_layer_gradients
from avalanche_esn_muc.utils.device import Precision, autocast


def compute_summed_importance(
    extractor: nn.Module, heads: Callable[[Tensor], Tensor], images: Tensor, precision: Precision = "float32"
) -> dict[str, Tensor]:
    """Sum the absolute per-image gradients over `images` (Eq. 6 and 7, before the division by N).

    The objective is the mean square of the logits, which is the scale that the paper's λ assumes.

    Args:
        extractor: A module in eval mode. Its frozen parameters are omitted.
        heads: Maps shape [batch_size, feature_dim] to shape [batch_size, num_classifiers, num_classes].
        images: Shape [batch_size, channels, height, width].
        precision: Applies if `compute_summed_layer_gradients` supports `extractor`. Otherwise autocast is not used.

    Returns:
        For each parameter name, a tensor of shape [num_classifiers, *parameter.shape].
    """
    parameters = {name: value for name, value in extractor.named_parameters() if value.requires_grad}

    def compute_batch_objectives(images: Tensor) -> Tensor:
        with autocast(precision, images.device):
            features = extractor(images)
        return heads(features.to(images.dtype)).square().mean(dim=2)

    def compute_image_objectives(parameters: dict[str, Tensor], image: Tensor) -> Tensor:
        return heads(functional_call(extractor, parameters, (image[None],)))[0].square().mean(dim=1)

    with torch.no_grad():
        if sums := compute_summed_layer_gradients(extractor, compute_batch_objectives, images):
            return {name: sums[parameter] for name, parameter in parameters.items()}
        detached_parameters = {name: value.detach() for name, value in parameters.items()}
        gradients = vmap(jacrev(compute_image_objectives), in_dims=(None, 0))(detached_parameters, images)
    return {name: gradient.abs().sum(dim=0) for name, gradient in gradients.items()}


def compute_stability_factor(main_importance: Tensor, side_importance: Tensor) -> Tensor:
    """Compute the stability factor γ (Eq. 9 and 10).

    Args:
        main_importance: α, of any shape.
        side_importance: δ, shape [K, *main_importance.shape].

    Returns:
        Values in [0, e], even where α is 0, with the shape of `main_importance`.
    """
    deviation = (side_importance - main_importance).square().mean(dim=0).sqrt()
    return torch.exp(1 - deviation / main_importance.clamp(min=torch.finfo(main_importance.dtype).tiny))


def compute_penalty_weights(importance: Tensor, stability_factor: Tensor | float | None = None) -> Tensor:
    """Compute the weights α + γδ of the penalty (Eq. 11).

    Args:
        importance: The importance for the main classifier and the K side classifiers, shape [1 + K, *parameter.shape].
        stability_factor: γ. Default: the result of `compute_stability_factor`.

    Returns:
        A tensor with the shape of the parameter.
    """
    main_importance, side_importance = importance[0], importance[1:]
    if not len(side_importance):
        return main_importance
    if stability_factor is None:
        stability_factor = compute_stability_factor(main_importance, side_importance)
    return main_importance + stability_factor * side_importance.mean(dim=0)
