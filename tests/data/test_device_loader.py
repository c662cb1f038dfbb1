"""Batched uint8 augmentation, compared with the per-image transforms that it replaces."""

import random

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.utils import as_classification_dataset
from PIL import ImageEnhance, ImageOps
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.transforms import v2

from avalanche_esn_muc import Preprocessing
from avalanche_esn_muc.data import device_loader
from avalanche_esn_muc.data.batch_transforms import sample_crop_boxes
from avalanche_esn_muc.data.batches import ShardedBatchSampler
from avalanche_esn_muc.data.device_loader import create_device_loader
from tests.support import CallbackPlugin, make_image, make_strategy

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
STANDARD_TRANSFORM = v1.Compose(
    [v1.RandomCrop(12, padding=1), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
)
SUPPORTED_TRANSFORMS = {
    "torchvision": STANDARD_TRANSFORM,
    "tensor first": v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomCrop(12, 1)]),
    "resized": v1.Compose([v1.Resize(9), v1.RandomCrop((8, 9), (1, 0), padding_mode="reflect"), v1.ToTensor()]),
    "grayscale": v1.Compose([v1.Grayscale(), v1.RandomHorizontalFlip(1.0), v1.ToTensor()]),
    "version 2": v2.Compose(
        [v2.ToImage(), v2.RandomCrop(12, (1, 0, 0, 2)), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]
    ),
    "preprocessing": Preprocessing(size=(8, 8), mean=MEAN, std=STD).train_transform,
    "preprocessing, evaluation": Preprocessing(size=(8, 6)).eval_transform,
}


class PILDataset(Dataset):
    def __init__(self, count=4, modify_image=lambda image, index: image):
        self.targets, self.modify_image, self.read_count = [index % 4 for index in range(count)], modify_image, 0

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.read_count += 1
        return self.modify_image(make_image(str(self.targets[index]), index), index), self.targets[index]


def make_dataset(transform, data=None):
    return as_classification_dataset(data or PILDataset(), transform_groups={"train": transform})


def make_loader(data):
    return create_device_loader(data, ShardedBatchSampler(len(data), len(data), shuffle=False), torch.device("cpu"))


@pytest.mark.parametrize("name", SUPPORTED_TRANSFORMS)
def test_batch_transform_produces_same_variants_as_image_transform(name):
    data = make_dataset(SUPPORTED_TRANSFORMS[name])
    loader = make_loader(data)
    batched = torch.stack([images[1] for _ in range(300) for images, _ in loader]).unique(dim=0)
    single = torch.stack([data[1][0] for _ in range(300)]).unique(dim=0)
    assert len(batched) == len(single)
    assert (batched[:, None] - single).abs().flatten(2).amax(dim=2).amin(dim=1).max() < 1e-5


def test_each_image_is_augmented_independently():
    ((images, _),) = make_loader(make_dataset(STANDARD_TRANSFORM, PILDataset(200, lambda *_: make_image("same"))))
    assert len(images.unique(dim=0)) == 3 * 3 * 2


def test_labels_follow_class_mapping_and_dataset_is_unmodified():
    options = {"fixed_class_order": [3, 1, 0, 2], "class_ids_from_zero_from_first_exp": True}
    benchmark = nc_benchmark(PILDataset(12), PILDataset(), 2, True, train_transform=v1.ToTensor(), **options)
    data = benchmark.train_stream[1].dataset.train()
    (batch,) = make_loader(data)
    torch.testing.assert_close(batch, data.collate_fn([data[index] for index in range(len(data))]))


class FlipSubclass(v1.RandomHorizontalFlip):
    pass


UNSUPPORTED_DATASETS = {
    "unknown transform": lambda: make_dataset(v1.Compose([v1.ColorJitter(contrast=0.5), v1.ToTensor()])),
    "subclass": lambda: make_dataset(v1.Compose([FlipSubclass(), v1.ToTensor()])),
    "colored padding": lambda: make_dataset(v1.Compose([v1.RandomCrop(12, 1, fill=(9, 9, 9)), v1.ToTensor()])),
    "mixed sizes": lambda: make_dataset(
        STANDARD_TRANSFORM, PILDataset(4, lambda image, index: image.resize((12 + index, 12)))
    ),
    "palette": lambda: make_dataset(v1.ToTensor(), PILDataset(4, lambda image, _: image.convert("P"))),
    "augments itself": lambda: make_dataset(
        STANDARD_TRANSFORM, PILDataset(40, lambda image, _: ImageOps.mirror(image) if random.random() < 0.5 else image)
    ),
    "two transforms": lambda: make_dataset(STANDARD_TRANSFORM).concat(make_dataset(v1.ToTensor())),
}


@pytest.mark.parametrize("name", UNSUPPORTED_DATASETS)
def test_unsupported_dataset_returns_none(name):
    random.seed(0)
    assert make_loader(UNSUPPORTED_DATASETS[name]()) is None


def test_dataset_over_size_limit_returns_none(monkeypatch):
    monkeypatch.setattr(device_loader, "MAX_BYTES", 4 * 3 * 12 * 12)
    assert (
        make_loader(make_dataset(STANDARD_TRANSFORM))
        and make_loader(make_dataset(STANDARD_TRANSFORM, PILDataset(5))) is None
    )


def test_images_are_read_once_and_released_after_stage():
    def count_reads(epochs):
        data, shapes = PILDataset(16), set()
        benchmark = nc_benchmark(
            data, PILDataset(), 2, False, train_transform=SUPPORTED_TRANSFORMS["preprocessing"], seed=0
        )
        recorder = CallbackPlugin(before_forward=lambda strategy: shapes.add(strategy.mb_x.shape))
        strategy = make_strategy("muc-lwf", train_epochs=epochs, plugins=[recorder])
        strategy.train(benchmark.train_stream)
        assert shapes == {(8, 3, 8, 8)} and not strategy.dataloader
        return data.read_count

    assert count_reads(1) == count_reads(5)


DETERMINISTIC_TRANSFORMS = {
    "enlarged": (Preprocessing(size=(30, 20)).eval_transform, (12, 12)),
    "enlarged and cropped": (Preprocessing(size=(16, 16), resize=19).eval_transform, (12, 12)),
    "shrunk": (Preprocessing(size=(8, 20)).eval_transform, (8, 20)),
    "torchvision": (v1.Compose([v1.Resize(25), v1.ToTensor(), v1.Normalize(MEAN, STD)]), (12, 12)),
}


@pytest.mark.parametrize("name", DETERMINISTIC_TRANSFORMS)
def test_images_are_stored_at_the_smaller_size_and_transformed_exactly(name):
    transform, stored_size = DETERMINISTIC_TRANSFORMS[name]
    dataset = make_dataset(transform)
    loader = make_loader(dataset)
    ((images, _),) = loader
    assert loader.images.pixels.shape[2:] == stored_size
    assert images.equal(torch.stack([image for image, _ in dataset]))


def test_images_of_mixed_sizes_are_resized_when_read():
    images = PILDataset(4, lambda image, index: image.resize((12 + index, 12)))
    dataset = make_dataset(Preprocessing(size=(20, 20)).eval_transform, images)
    ((batch, _),) = make_loader(dataset)
    assert batch.equal(torch.stack([image for image, _ in dataset]))


@pytest.mark.parametrize("size", [(12, 12), (4, 40)])
def test_crop_boxes_have_the_distribution_of_torchvision(size):
    scale, ratio, image = (0.08, 1.0), (3 / 4, 4 / 3), torch.empty(3, *size)
    expected = torch.tensor([v1.RandomResizedCrop.get_params(image, scale, ratio) for _ in range(3000)]).double()
    boxes = sample_crop_boxes(30000, size, scale, ratio).double()
    assert (boxes[:, :2] + boxes[:, 2:] <= torch.tensor(size)).all()
    torch.testing.assert_close(boxes.mean(dim=0), expected.mean(dim=0), atol=0.05, rtol=0.04)
    torch.testing.assert_close(boxes.T.cov(), expected.T.cov(), atol=0.4, rtol=0.15)


def test_brightness_jitter_matches_pillow():
    images = PILDataset()
    ((batch, _),) = make_loader(make_dataset(v1.Compose([v1.ColorJitter((1.3, 1.3)), v1.ToTensor()]), images))
    expected = v1.ToTensor()(ImageEnhance.Brightness(images[2][0]).enhance(1.3))
    torch.testing.assert_close(batch[2], expected, atol=1.01 / 255, rtol=0)
    assert (batch[2] == expected).float().mean() > 0.9
