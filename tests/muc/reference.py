"""Unoptimized reference implementations of MUC's equations."""

import torch
from torch.nn import functional as F


def get_reference_classifiers(head):
    """Return the main classifier and each side classifier as separate functions."""
    pairs = zip(head.side_weight, head.side_bias, strict=True)
    return [head.main, *(lambda features, w=w, b=b: F.linear(features, w, b) for w, b in pairs)]


def compute_reference_importance(extractor, head, images):
    parameters = {name: p for name, p in extractor.named_parameters() if p.requires_grad}
    totals = {name: p.new_zeros(len(get_reference_classifiers(head)), *p.shape) for name, p in parameters.items()}
    for index, classifier in enumerate(get_reference_classifiers(head)):
        for image in images:
            output = classifier(extractor(image[None])).square().mean()
            gradients = torch.autograd.grad(output, list(parameters.values()))
            for total, gradient in zip(totals.values(), gradients, strict=True):
                total[index] += gradient.abs()
    return totals


def compute_reference_divergence(logits, teacher_logits):
    total = 0
    for student, teacher in zip((logits / 2).softmax(dim=1), (teacher_logits / 2).softmax(dim=1), strict=True):
        total = total + (teacher * (teacher / student).log()).sum()
    return total / len(logits)
