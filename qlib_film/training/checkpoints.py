"""The training state after an epoch, as one file that is replaced atomically."""

import os
from pathlib import Path
from typing import Any

import torch


def save_checkpoint(path: Path, states: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    with temporary_path.open("wb") as file:
        torch.save(states, file)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def load_checkpoint(path: Path) -> list[dict[str, Any]]:
    return torch.load(path, map_location="cpu", weights_only=True)
