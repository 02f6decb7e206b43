"""How much a fit may compute, for the choices that precede building its network.

Without a time limit nothing is measured, so the plan depends only on the kind of device.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from time import monotonic

import torch

from fitvision._data.images.samples import Samples
from fitvision._data.images.sequences import ImageSequence
from fitvision._data.images.spec import InputSpec
from fitvision._engine.clock import Clock
from fitvision._engine.distributed.process_group import ProcessGroup
from fitvision._utils.devices import capabilities

# What a backbone may cost without a time limit: in all, or for each image of a large set.
_USUAL_FLOPS, _USUAL_FLOPS_AN_IMAGE = 25e12, 5e9
_GPU_FACTOR = 50


@dataclass(frozen=True)
class Budget:
    """Every process must ask it the same questions, as they get the answers of rank 0."""

    samples: Samples
    clock: Clock
    device: torch.device
    process_group: ProcessGroup

    @property
    def is_timed(self) -> bool:
        return self.clock.limit < math.inf

    @property
    def on_gpu(self) -> bool:
        return not capabilities(self.device).host

    @property
    def usual_flops(self) -> float:
        """The operations that a backbone gets for one look at the data, if time is not limited."""
        on_cpu = max(_USUAL_FLOPS, _USUAL_FLOPS_AN_IMAGE * len(self.samples))
        return on_cpu * (_GPU_FACTOR if self.on_gpu else 1)

    def flops(self) -> float:
        """Give the operations that a time limit leaves, once the images are read."""
        speed, reading = self._measured
        left = max(self.clock.remaining(), 0)
        seconds = max(left - reading, left / 2)  # reading stops when half is gone
        return self.process_group.broadcast(seconds * speed * self.process_group.size)

    @functools.cached_property
    def _measured(self) -> tuple[float, float]:
        return _network_speed(self.device), len(self.samples) * _seconds_to_decode(self.samples)


def _network_speed(device: torch.device) -> float:
    """Estimate the operations a second of a network on this device."""
    rows = 1024 if capabilities(device).host else 16384
    left, right = torch.ones(rows, 384, device=device), torch.ones(384, 1536, device=device)
    times = []
    for _ in range(5):
        started = monotonic()
        float((left @ right)[0, 0])
        times.append(monotonic() - started)
    return 0.7 * 2 * rows * 384 * 1536 / min(times)  # a whole network runs below the peak


def _seconds_to_decode(samples: Samples) -> float:
    if not isinstance(samples, ImageSequence):
        return 0.0
    spec, started = InputSpec((3, 160, 160), "uint8", 255, False, True), monotonic()
    try:
        samples.read(0, spec, 0)
    except ValueError:  # loading reports it
        return 0.0
    return (monotonic() - started) / torch.get_num_threads()
