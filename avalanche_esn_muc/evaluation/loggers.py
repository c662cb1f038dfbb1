"""Avalanche loggers that need adaptation to current versions of their libraries."""

import secrets
from types import SimpleNamespace
from typing import Any

import wandb
from avalanche import logging


class _ExtendedWandb:
    """The `wandb` module with the two removed names that Avalanche's logger reads. The module is not modified."""

    def __init__(self) -> None:
        self.viz = SimpleNamespace(CustomChart=wandb.plot.custom_chart.CustomChart)
        self.util = SimpleNamespace(generate_id=lambda: secrets.token_hex(4))

    def __getattr__(self, name: str) -> Any:
        return getattr(wandb, name)


class WandBLogger(logging.WandBLogger):
    """Avalanche's Weights & Biases logger, for current versions of `wandb`. It takes the same arguments."""

    def import_wandb(self) -> None:
        self.wandb = _ExtendedWandb()
