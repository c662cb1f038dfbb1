"""Synthetic features and their statistics."""

import torch

from avalanche_esn_muc.models.class_statistics import ClassStatistics, add_images


def make_clusters(counts, feature_dim, noise=1.0):
    labels = torch.repeat_interleave(torch.tensor(counts))
    features = torch.randn(len(counts), feature_dim)[labels] + noise * torch.randn(len(labels), feature_dim)
    return features.double(), labels


def estimate_statistics(features, labels):
    return add_images(ClassStatistics.create_empty(features), features, labels)
