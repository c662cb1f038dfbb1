"""Unoptimized reference implementation of ESN: float32, with a backbone forward pass for every batch.

    python -m benchmarks.reference_esn DATA_DIRECTORY BACKBONE STAGE_COUNT EPOCH_COUNT

Like the library's default, it has no prompts and therefore needs no backbone gradients.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import timm
import torch
from timm.layers import Mlp
from timm.models.cait import ClassAttn
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

BATCH_SIZE = 128


class ReferenceHead(nn.Module):
    """timm's class attention in a pre-norm block, followed by a linear classifier."""

    def __init__(self, embed_dim: int, num_heads: int, num_classes: int) -> None:
        super().__init__()
        self.token = nn.Parameter(0.02 * torch.randn(1, 1, embed_dim))
        self.norm1, self.norm2 = nn.LayerNorm(embed_dim), nn.LayerNorm(embed_dim)
        self.attention = ClassAttn(embed_dim, num_heads, qkv_bias=True)
        self.mlp, self.classifier = Mlp(embed_dim, embed_dim // 2), nn.Linear(embed_dim, num_classes)

    def forward(self, tokens: Tensor) -> Tensor:
        token = self.token.expand(len(tokens), -1, -1)
        token = token + self.attention(self.norm1(torch.cat([token, tokens], dim=1)))
        return self.classifier(token + self.mlp(self.norm2(token)))[:, 0]


def select_stages(logits: Tensor, temperature: float) -> Tensor:
    """Return the stage with the lowest free energy, for `logits` of shape [batch_size, num_stages, num_classes]."""
    return (logits / temperature).logsumexp(dim=2).argmax(dim=1)


def train_reference_esn(data_directory: Path, backbone: str, stage_count: int, epoch_count: int) -> float:
    """Train and evaluate each stage, and return the final accuracy."""
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    vit = timm.create_model(backbone, pretrained=True, num_classes=0).requires_grad_(False).eval().to(device)
    vit.norm = nn.Identity()
    size, normalize = vit.patch_embed.img_size, [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    augment = transforms.Compose([transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), *normalize])
    resize = transforms.Compose([transforms.Resize(size), *normalize])
    train_set = ImageFolder(data_directory / "train", augment)
    calibration_set = ImageFolder(data_directory / "train", resize)
    test_set = ImageFolder(data_directory / "test", resize)
    classes_per_stage, heads, temperature_pool = len(train_set.classes) // stage_count, [], []

    def iterate_tokens(dataset: ImageFolder, first_stage: int, last_stage: int) -> Iterator[tuple[Tensor, Tensor]]:
        class_ids = range(first_stage * classes_per_stage, (last_stage + 1) * classes_per_stage)
        indices = [index for index, label in enumerate(dataset.targets) if label in class_ids]
        for images, labels in DataLoader(Subset(dataset, indices), BATCH_SIZE, shuffle=True):
            yield vit.forward_features(images.to(device)), labels.to(device)

    @torch.no_grad()
    def compute_logits(dataset: ImageFolder, first_stage: int, last_stage: int) -> Iterator[Tensor]:
        batches = [
            (torch.stack([head(tokens) for head in heads], dim=1), labels)
            for tokens, labels in iterate_tokens(dataset, first_stage, last_stage)
        ]
        return map(torch.cat, zip(*batches, strict=True))

    for stage in range(stage_count):
        heads.append(ReferenceHead(vit.embed_dim, vit.blocks[0].attn.num_heads, classes_per_stage).to(device))
        optimizer = torch.optim.SGD(heads[-1].parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epoch_count)
        for _ in range(epoch_count):
            for tokens, labels in iterate_tokens(train_set, stage, stage):
                logits = heads[-1](tokens)
                anchor_loss = (10 - (-logits).logsumexp(dim=1)).square().mean()
                optimizer.zero_grad()
                (F.cross_entropy(logits, labels - stage * classes_per_stage) + 0.1 * anchor_loss).backward()
                optimizer.step()
            scheduler.step()
        if stage:
            logits, _ = compute_logits(calibration_set, stage, stage)
            candidates = (step / 1000 for step in range(1, 1001))
            temperature_pool.append(max(candidates, key=lambda value: (select_stages(logits, value) == stage).sum()))
        logits, labels = compute_logits(test_set, 0, stage)
        votes = torch.stack([select_stages(logits, temperature) for temperature in temperature_pool or [1.0]])
        stages = votes.mode(dim=0).values
        predictions = stages * classes_per_stage + logits[range(len(logits)), stages].argmax(dim=1)
    return float((predictions == labels).float().mean())


if __name__ == "__main__":
    print(train_reference_esn(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])))
