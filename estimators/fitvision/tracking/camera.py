"""How the camera moved between two frames. Points are complex numbers, x + iy."""

from __future__ import annotations

import itertools
import math

import numpy as np

Move = tuple[complex, complex]  # a point goes to scale * point + shift; the scale also turns

_PIXELS = 96 * 96  # of a thumbnail, about
_PATCH, _GRID = 32, 3  # its patches' side, and their number along each axis
_WINDOW = np.outer(*[np.sin(np.pi * (np.arange(_PATCH) + 0.5) / _PATCH)] * 2).astype(np.float32)
_FAINTEST = 0.2  # grey levels; a patch with less texture tells nothing
_CHANCE = 0.25  # the correlation that patches of unrelated noise stay below, at their best shift
_STILL = 0.9  # the correlation of two thumbnails above which a patch has not moved
_TOLERANCE, _LEAST_PATCHES = 1.5, 4  # thumbnail pixels within which so many patches must agree
_MOST_ZOOM = 0.4
_PAIRS = np.array(list(itertools.combinations(range(_GRID**2), 2))).T
_LEAST_TRACKS, _MOST_VOTERS = 3, 16


def _shifts(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the shift between each pair of (n, H, W) images, and their correlation after it."""
    from scipy import fft

    count, height, width = before.shape
    spectra = fft.rfft2(np.stack([before, after]))
    # Whitened only by half, which leaves a peak even when a zoom blurs the finest detail.
    sizes = np.abs(spectra) + 1e-3
    cross = spectra[1] * spectra[0].conj() / np.sqrt(sizes[0] * sizes[1])
    surface = fft.irfft2(cross, (height, width))
    correlations = surface.max((1, 2)) / np.sqrt(sizes.mean((2, 3)).prod(0))
    y, x = np.divmod(surface.reshape(count, -1).argmax(1), width)
    images, steps = np.arange(count), np.array([[-1], [0], [1]])

    def refined(place: np.ndarray, around: np.ndarray, length: int) -> np.ndarray:
        low, peak, high = around
        fraction = (high - low) / (2 * (2 * peak - low - high) + 1e-9)
        return (place + length // 2) % length - length // 2 + fraction

    across = refined(x, surface[images, y, (x + steps) % width], width)
    down = refined(y, surface[images, (y + steps) % height, x], height)
    return across + 1j * down, correlations


def _agreed(points: np.ndarray, moved: np.ndarray, usable: np.ndarray) -> Move | None:
    """Give the zoom, turn and shift that most patches share. Each pair proposes one."""
    first, second = _PAIRS
    scales = (moved[first] - moved[second]) / (points[first] - points[second])
    expected = moved[first, None] + scales[:, None] * (points - points[first, None])
    agree = usable & (np.abs(expected - moved) < _TOLERANCE)
    agree &= (np.abs(scales - 1) < _MOST_ZOOM)[:, None]
    chosen = agree[agree.sum(1).argmax()]
    if chosen.sum() < _LEAST_PATCHES:
        return None
    points, moved = points[chosen], moved[chosen]
    centred = points - points.mean()
    scale = np.vdot(centred, moved) / np.vdot(centred, centred)
    return complex(scale), complex(moved.mean() - scale * points.mean())


class Background:
    """The texture of a frame outside its objects, in a thumbnail."""

    def __init__(self, pixels: np.ndarray, boxes: np.ndarray) -> None:
        from scipy import fft, ndimage

        self.size = pixels.shape[:2]
        step = min(math.sqrt(math.prod(self.size) / _PIXELS), min(self.size) / (2 * _PATCH))
        half = max(round(step / 2), 1)
        self.step = 2 * half
        green = pixels[half // 2 :: half, half // 2 :: half, 1]
        height, width = (side // 2 for side in green.shape)
        while height > 1 and fft.next_fast_len(height, real=True) != height:
            height -= 1
        while width > 1 and fft.next_fast_len(width, real=True) != width:
            width -= 1
        green = green[: 2 * height, : 2 * width].astype(np.float32)
        rows = green[::2] + green[1::2]
        small = (rows[:, ::2] + rows[:, 1::2]) / 4
        self.texture = small - ndimage.uniform_filter(small, 5)
        # The filter spreads an object's outline by two pixels.
        corners = (boxes / self.step + [-2, -2, 4, 4]).clip(0, max(height, width)).astype(int)
        for left, top, right, bottom in corners.tolist():
            self.texture[top:bottom, left:right] = 0

    def is_shifted_by(self, move: Move) -> bool:
        """Tell a move from the noise of measuring one, which is below a thumbnail's pixel."""
        corners = np.array([0, complex(*self.size[::-1])])
        return bool(np.abs((move[0] - 1) * corners + move[1]).max() > self.step / 2)

    def move_from(self, earlier: Background) -> Move | None:
        """Give the camera's move since an earlier frame, or None if the background cannot tell."""
        before, after = earlier.texture, self.texture
        if earlier.size != self.size or min(after.shape) < _PATCH + _GRID:
            return None
        if np.vdot(before, after) > _STILL * np.linalg.norm(before) * np.linalg.norm(after):
            return 1, 0
        whole = _shifts(before[None], after[None])[0][0]
        offset = np.array([round(whole.imag), round(whole.real)])
        first, last = (-offset).clip(min=0), np.subtract(after.shape, _PATCH) - offset.clip(min=0)
        if (last - first < _GRID).any():
            return None
        tops, lefts = np.linspace(first, last, _GRID).astype(int).T
        tops, lefts = tops.repeat(_GRID), np.tile(lefts, _GRID)
        patches = np.lib.stride_tricks.sliding_window_view
        before = patches(before, _WINDOW.shape)[tops, lefts] * _WINDOW
        after = patches(after, _WINDOW.shape)[tops + offset[0], lefts + offset[1]] * _WINDOW
        usable = np.minimum(np.abs(before).mean((1, 2)), np.abs(after).mean((1, 2))) > _FAINTEST
        shifts, correlations = _shifts(before, after)
        usable &= correlations > _CHANCE
        points = lefts + 1j * tops + _PATCH / 2 * (1 + 1j)
        move = _agreed(points, points + complex(*offset[::-1]) + shifts, usable)
        return move and (move[0], move[1] * self.step)


def common_shift(
    expected: np.ndarray, reaches: np.ndarray, seen: np.ndarray, alike: np.ndarray
) -> Move | None:
    """Find a jolt of the camera from boxes alone: most tracks miss their detection by one shift.

    Tracks are ``expected`` within their ``reaches``. ``alike`` marks the detections of their shape.
    """
    if len(expected) < _LEAST_TRACKS or not len(seen):
        return None
    errors, reaches, alike = (
        each[:_MOST_VOTERS] for each in (seen - expected[:, None], reaches[:, None], alike)
    )
    errors = np.where(alike, errors, np.inf)
    unmoved = (np.abs(errors) < reaches).any(1).sum()
    if 2 * unmoved > len(errors):
        return None
    nearest = np.take_along_axis(errors, np.abs(errors).argsort(1)[:, :_MOST_VOTERS], 1)
    shifts = nearest[np.isfinite(nearest)]
    if not len(shifts):
        return None
    shifts = shifts[np.abs(shifts).argsort()]  # of those that do equally well, the least wins
    agree = np.abs(nearest - shifts[:, None, None]) < reaches
    votes = agree.any(2).sum(1)
    if votes.max() < max(_LEAST_TRACKS, 0.7 * len(errors), unmoved + 2):
        return None
    return 1, complex(nearest[agree[votes.argmax()]].mean())
