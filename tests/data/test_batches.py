"""Batch sizes and the batch sampler."""

from avalanche_esn_muc.data.batches import ShardedBatchSampler, select_batch_size
from tests.support import (
    train_strategy,
)


def test_default_batch_size_shrinks_for_small_stages():
    assert [select_batch_size(images, 30, 1000) for images in (300, 2000, 5000, 10**6)] == [16, 32, 128, 128]
    assert train_strategy("esn").train_mb_size == 16
    assert train_strategy("esn", train_mb_size=128).train_mb_size == 128


def test_sampler_yields_each_index_once_without_singleton_batches():
    for images in range(2, 40):
        for size in (2, 3, 16):
            sampler = ShardedBatchSampler(images, size)
            batches = list(sampler)
            assert sorted(index for batch in batches for index in batch) == list(range(images))
            assert len(batches) == len(sampler) and all(2 <= len(batch) <= size + 1 for batch in batches)
