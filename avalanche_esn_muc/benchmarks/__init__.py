"""Avalanche benchmark generators."""

from avalanche_esn_muc.benchmarks.domainnet import SplitDomainNet
from avalanche_esn_muc.benchmarks.five_datasets import FiveDatasets
from avalanche_esn_muc.benchmarks.image_folder import SplitImageFolder

__all__ = ["FiveDatasets", "SplitDomainNet", "SplitImageFolder"]
