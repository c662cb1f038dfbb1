"""The data of the examples: scikit-learn's 8x8 digits, which need no download."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

TRAIN_COUNT = 1200


def load_digit_datasets() -> tuple[TensorDataset, TensorDataset]:
    """Return the training set and the test set, with images as 64 values in [0, 1]."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float() / 16
    train_rows, test_rows = slice(TRAIN_COUNT), slice(TRAIN_COUNT, None)
    return TensorDataset(images[train_rows], labels[train_rows]), TensorDataset(images[test_rows], labels[test_rows])
