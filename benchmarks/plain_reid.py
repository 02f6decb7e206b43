"""The peer for re-identification: a plain float32 PyTorch loop that uses nothing of fitvision."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.linalg import fractional_matrix_power
from sklearn.covariance import ShrunkCovariance
from sklearn.preprocessing import normalize
from torch import Tensor, nn
from torchvision.transforms import v2

SIZE = (128, 64)
EPOCHS, IDENTITIES, VIEWS = 15, 16, 4
SHRINKAGE = 2 / 3  # as in fitvision
_NORMALIZE = v2.Compose(
    [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


class Baseline(nn.Module):
    def __init__(self, n_identities: int) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
        first = self.backbone.layer4[0]
        first.conv1.stride = first.downsample[0].stride = (1, 1)
        self.neck = nn.BatchNorm1d(512)
        self.neck.bias.requires_grad_(False)
        self.classifier = nn.Linear(512, n_identities, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pooled = self.backbone(x)
        return pooled, self.neck(pooled)


def pixels(pictures: Sequence[Image.Image]) -> Tensor:
    resized = [np.asarray(p.convert("RGB").resize(SIZE[::-1], Image.BILINEAR)) for p in pictures]
    return torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2).contiguous()


def batches(labels: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    while True:
        chosen = rng.choice(len(members), IDENTITIES, replace=False)
        yield np.concatenate(
            [rng.choice(members[i], VIEWS, len(members[i]) < VIEWS) for i in chosen]
        )


def hardest_pairs(features: Tensor, labels: Tensor) -> Tensor:
    distances = torch.cdist(features, features)
    same = labels[:, None] == labels[None]
    far, near = (distances * same).amax(1), distances.masked_fill(same, torch.inf).amin(1)
    return F.relu(far - near + 0.3).mean()


def train(
    paths: Sequence[str], identities: np.ndarray, seed: int, device: str
) -> tuple[Baseline, float]:
    """Give the trained network and the CPU seconds that it took, decoding included."""
    started = time.process_time()
    torch.manual_seed(seed)
    X = pixels([Image.open(path) for path in paths])
    labels = np.unique(identities, return_inverse=True)[1]
    net = Baseline(labels.max() + 1).to(device, memory_format=torch.channels_last)
    augment = v2.Compose(
        [v2.RandomHorizontalFlip(), v2.RandomCrop(SIZE, padding=5), _NORMALIZE, v2.RandomErasing()]
    )
    steps = EPOCHS * (len(X) // (IDENTITIES * VIEWS))
    optimizer = torch.optim.Adam(
        [p for p in net.parameters() if p.requires_grad], weight_decay=5e-4
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for _, rows in zip(range(steps), batches(labels, np.random.default_rng(seed)), strict=False):
        y = torch.from_numpy(labels[rows]).to(device)
        pooled, features = net(torch.stack([augment(X[row]) for row in rows]).to(device))
        loss = F.cross_entropy(net.classifier(features), y, label_smoothing=0.1)
        optimizer.zero_grad()
        (loss + hardest_pairs(pooled, y)).backward()
        optimizer.step()
        schedule.step()
    return net.cpu().eval(), time.process_time() - started


@torch.no_grad()
def embed(net: Baseline, pictures: Sequence[Image.Image]) -> np.ndarray:
    """Average each picture's features with those of its mirror image."""
    inputs = map(_NORMALIZE, pixels(pictures).split(64))
    return F.normalize(torch.cat([net(x)[1] + net(x.flip(-1))[1] for x in inputs])).numpy()


def whitener(embeddings: np.ndarray, identities: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Give a function that damps the directions in which one individual's pictures vary."""
    centres = np.stack([embeddings[identities == one].mean(0) for one in identities])
    within = ShrunkCovariance(shrinkage=SHRINKAGE).fit(embeddings - centres).covariance_
    matrix = fractional_matrix_power(within, -0.5).real
    return lambda new: normalize(new @ matrix)
