"""Seeded data that is unlike digits and clothes: textures, spectrograms and vibration signals.

Each function gives images as bytes, and their classes.
"""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float64]
Classes = NDArray[np.int64]
Data = tuple[Bytes, Classes]


def to_bytes(levels: Floats) -> Bytes:
    """Rounded and clipped."""
    return np.clip(np.rint(levels), 0, 255).astype(np.uint8)


def textures(count: int, seed: int) -> Data:
    """Six kinds of filtered noise in 40x40 colour pictures, under changing tint and light."""
    random = np.random.default_rng(seed)
    classes = random.integers(6, size=count)
    # The grain's frequency, its direction, how much that spreads, and how hard its edges are.
    kinds = np.array(
        [
            [0.12, 0.0, 0.35, 0.3],
            [0.12, 0.7, 0.35, 0.3],
            [0.18, 0.0, 0.35, 0.3],
            [0.12, 0.0, 3.0, 0.3],
            [0.12, 0.0, 3.0, 3.0],
            [0.18, 0.0, 3.0, 0.3],
        ]
    )
    frequency, direction, spread, hardness = kinds[classes].T[:, :, None, None]
    frequency = frequency * random.uniform(0.88, 1.12, frequency.shape)
    direction = direction + random.normal(0, 0.12, direction.shape)
    down, across = np.meshgrid(np.fft.fftfreq(40), np.fft.fftfreq(40), indexing="ij")
    off_ring = (np.hypot(down, across) / frequency - 1) / 0.4
    off_axis = np.sin(np.arctan2(down, across) - direction) / spread
    noise = np.fft.fft2(random.normal(size=(count, 40, 40)))
    grain = np.fft.ifft2(noise * np.exp(-(off_ring**2 + off_axis**2) / 2)).real
    grain = np.tanh(hardness * grain / grain.std((1, 2), keepdims=True))
    grain /= grain.std((1, 2), keepdims=True)
    tint, light = (
        random.uniform(0.8, 1.2, (count, 1, 1, 3)),
        random.uniform(80, 140, (count, 1, 1, 1)),
    )
    levels = tint * light * (1 + 0.25 * grain[..., None])
    return to_bytes(levels + random.normal(0, 5, levels.shape)), classes


def blemished(count: int, seed: int) -> Data:
    """The first texture. In class 1, a round spot 10 pixels across shows another one."""
    images, kinds = textures(8 * count + 200, seed)
    base, other = images[kinds == 0][:count], images[kinds > 2][:count]
    random = np.random.default_rng(seed + 1)
    classes = random.integers(2, size=count)
    row, column = random.uniform(6, 34, (2, count, 1, 1))
    down, across = np.ogrid[:40, :40]
    is_spot = (np.hypot(down - row, across - column) < 5) & (classes[:, None, None] == 1)
    relit = other * base.mean((1, 2), keepdims=True) / other.mean((1, 2), keepdims=True)
    return to_bytes(np.where(is_spot[..., None], relit, base)), classes


def spectrograms(count: int, seed: int) -> Data:
    """Six kinds of call in noise, at any pitch and onset: 32 bands by 49 frames of log power."""
    random = np.random.default_rng(seed)
    classes = random.integers(6, size=count)
    onset, length, pitch, loudness = random.uniform(
        [0.0, 0.45, 0.07, 0.4], [0.35, 0.65, 0.14, 1.5], (count, 4)
    ).T[:, :, None]
    time = (np.linspace(0, 1, 1600) - onset) / length
    bends = [0 * time, time - 0.5, 0.5 - time, 0.3 * np.sin(19 * time), 0 * time, abs(2 * time - 1)]
    bend = np.choose(classes[:, None], bends)
    phase = 2 * np.pi * np.cumsum(pitch * (1 + 0.7 * bend), axis=1)
    is_on = (abs(time - 0.5) < 0.5) & ((classes[:, None] != 4) | (np.sin(25 * time) > 0))
    sound = loudness * is_on * (np.sin(phase) + 0.5 * np.sin(2 * phase))
    sound += random.normal(0, 0.4, sound.shape)
    frames = np.lib.stride_tricks.sliding_window_view(sound, 64, axis=1)[:, ::32]
    power = abs(np.fft.rfft(frames * np.hanning(64))[..., :32]) ** 2
    return to_bytes(40 * np.log1p(power / 2).transpose(0, 2, 1)), classes


def vibrations(count: int, seed: int) -> Data:
    """A shaft, sound (class 0) or with one of four faults, at any speed and phase: 1x512 samples."""
    random = np.random.default_rng(seed)
    classes = random.integers(5, size=count)
    period, start, gain = random.uniform([50, 0, 0.8], [70, 1, 1.2], (count, 3)).T[:, :, None]
    turns = np.arange(512) / period + start
    angle, since = 2 * np.pi * turns, turns % 1 * period
    faults = [
        0 * angle,
        0.4 * np.sin(3 * angle),
        0.8 * np.exp(-since / 6) * np.sin(2.2 * since),
        0.8 * np.exp(-since / 6) * np.sin(1.0 * since),
        -np.maximum(np.sin(angle) - 0.5, 0),
    ]
    signal = gain * (np.sin(angle) + np.choose(classes[:, None], faults))
    return to_bytes(128 + 55 * (signal + random.normal(0, 0.15, signal.shape)))[
        :, None, :, None
    ], classes
