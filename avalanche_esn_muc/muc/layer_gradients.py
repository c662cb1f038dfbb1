"""Per-image gradients of a convolutional network, computed from batched backward passes.

In eval mode the images of a batch are independent. The gradient at a layer's output is therefore already per image, and
its product with the layer's input is the per-image gradient of the weights.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional as F

type LayerCall = tuple[Any, Tensor, GradientEdge]
"""A layer, its input, and the gradient edge of its output."""


def compute_summed_layer_gradients(
    network: nn.Module, compute_objectives: Callable[[Tensor], Tensor], images: Tensor
) -> dict[Tensor, Tensor] | None:
    """Sum the absolute per-image gradients of several objectives over `images`.

    Args:
        network: A module in eval mode.
        compute_objectives: Runs `network`, and maps `images` to shape [batch_size, num_objectives].
        images: Shape [batch_size, channels, height, width].

    Returns:
        For each trainable parameter, a tensor of shape [num_objectives, *parameter.shape]. None unless each trainable
        parameter is used only by one standard `Conv2d` or `BatchNorm2d`, which is called once on the whole batch.
    """
    layers = [
        layer
        for layer in network.modules()
        if any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
    ]
    if not all(map(_is_supported_layer, layers)):
        return None
    calls: list[LayerCall] = []

    def record_call(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        # The edge remains valid if a ReLU modifies the output in place.
        calls.append((layer, inputs[0].detach().to(output.dtype), get_gradient_edge(output)))

    handles = [layer.register_forward_hook(record_call) for layer in layers]
    try:
        with torch.enable_grad():
            objectives = compute_objectives(images).sum(dim=0).unbind()
    finally:
        for handle in handles:
            handle.remove()
    parameters = [parameter for layer, *_ in calls for parameter in layer.parameters() if parameter.requires_grad]
    has_whole_batches = all(inputs.dim() == 4 and len(inputs) == len(images) for _, inputs, _ in calls)
    if not has_whole_batches or len(calls) != len(layers) or not _is_each_used_once(objectives[0], parameters):
        return None
    edges = [edge for *_, edge in calls]
    gradients = zip(
        *(torch.autograd.grad(objective, edges, retain_graph=True) for objective in objectives), strict=True
    )
    return {
        parameter: total.to(parameter.dtype)
        for (layer, inputs, _), output_gradients in zip(calls, gradients, strict=True)
        for parameter, total in _compute_layer_sums(layer, inputs, output_gradients)
        if parameter is not None and parameter.requires_grad
    }


def _is_supported_layer(layer: Any) -> bool:
    if layer._forward_hooks or layer._forward_pre_hooks:
        return False
    if type(layer) is nn.BatchNorm2d:
        return layer.running_mean is not None
    options = (layer.groups, layer.dilation, layer.padding_mode) if type(layer) is nn.Conv2d else None
    return options == (1, (1, 1), "zeros") and not isinstance(layer.padding, str)


def _is_each_used_once(objective: Tensor, parameters: list[Tensor]) -> bool:
    """Return whether each of `parameters`, or its cast, has exactly one consumer in the graph of `objective`."""
    consumers: dict[Any, list[Any]] = {}
    stack: list[Any] = [objective.grad_fn]
    while stack:
        node = stack.pop()
        for source, _ in node.next_functions:
            if source is not None:
                stack += [] if source in consumers else [source]
                consumers.setdefault(source, []).append(node)
    return len(set(parameters)) == len(parameters) and all(
        len(nodes) == 1 and ("ToCopy" not in nodes[0].name() or len(consumers[nodes[0]]) == 1)
        for nodes in (consumers.get(get_gradient_edge(parameter).node, []) for parameter in parameters)
    )


def _compute_layer_sums(
    layer: Any, inputs: Tensor, output_gradients: tuple[Tensor, ...]
) -> Iterator[tuple[Any, Tensor]]:
    """Yield the bias and the weight of `layer`, each with the sum of its absolute per-image gradients."""
    # Shape [batch_size, num_positions, channels] for each objective. In the channels-last layout these are views.
    gradients = [gradient.flatten(2).mT for gradient in output_gradients]
    if layer.bias is not None:
        yield layer.bias, _sum_absolute(torch.stack([gradient.sum(dim=1) for gradient in gradients], dim=1))
    if isinstance(layer, nn.BatchNorm2d):
        normalized_inputs = F.batch_norm(inputs, layer.running_mean, layer.running_var, eps=layer.eps).flatten(2).mT
        weight_gradients = [(gradient * normalized_inputs).sum(dim=1) for gradient in gradients]
        yield layer.weight, _sum_absolute(torch.stack(weight_gradients, dim=1))
        return
    (kernel_height, kernel_width), (padding_height, padding_width) = layer.kernel_size, layer.padding
    padding = (0, 0, padding_width, padding_width, padding_height, padding_height)
    windows = F.pad(inputs.permute(0, 2, 3, 1), padding).unfold(1, kernel_height, layer.stride[0])
    windows = windows.unfold(2, kernel_width, layer.stride[1]).permute(0, 1, 2, 4, 5, 3)
    total = _sum_absolute(torch.cat(gradients, dim=2).mT @ windows.flatten(3).flatten(1, 2))
    yield layer.weight, total.view(len(gradients), -1, kernel_height, kernel_width, inputs.shape[1]).movedim(4, 2)


def _sum_absolute(gradients: Tensor) -> Tensor:
    return gradients.abs_().sum(dim=0)
