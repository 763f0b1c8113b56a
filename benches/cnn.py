"""The supervised peer: two pooled 5x5 convolutions of 16 and 32 filters, and a linear layer."""

import numpy as np
import torch
from torch import nn

from generated import Bytes, Classes
from tasks import Task

STEPS = 2000
BATCH = 64


def floats(images: Bytes) -> torch.Tensor:
    """Grey images as the network takes them."""
    return torch.from_numpy(images).float().permute(0, 3, 1, 2) / 255


def error(task: Task, known: Classes, shift: int, seed: int) -> float:
    """The test error after AdamW on these images, each moved by up to `shift` pixels at each use."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(1, 16, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()]
    layers += [nn.Conv2d(16, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 7 * 7, 10))
    net = net.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    padded = nn.functional.pad(floats(task.images[known]), 4 * [shift])
    windows = padded.unfold(2, 28, 1).unfold(3, 28, 1)
    classes = torch.from_numpy(task.classes[known])
    for _ in range(STEPS):
        batch = torch.randint(len(known), (BATCH,))
        down, right = torch.randint(2 * shift + 1, (2, BATCH))
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(windows[batch, :, down, right]), classes[batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        parts = [net.eval()(part).argmax(1) for part in floats(task.test_images).split(1000)]
    return float(np.mean(torch.cat(parts).numpy() != task.test_classes))
