"""The step on a CUDA GPU: a small GPT, eager and compiled, and an image model fed from a host loader."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.timing import OURS, RAW, Row, interleave
from fabric import Fabric

VOCABULARY, LENGTH = 8192, 512


class GPT(nn.Module):
    def __init__(self, width: int = 512) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks = nn.TransformerEncoder(layer, 8, enable_nested_tensor=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH), persistent=False)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.embed(tokens), self.mask, is_causal=True))
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Images(Dataset):
    """Whole batches that cost nothing to load, so that the copy to the GPU is what differs."""

    def __init__(self) -> None:
        self.batch = torch.randn(64, 3, 224, 224).share_memory_(), torch.randint(10, (64,)).share_memory_()

    def __len__(self) -> int:
        return 40

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.batch


class ConvNet(nn.Sequential):
    def __init__(self) -> None:
        widths = [(3, 64), (64, 128), (128, 256), (256, 512)]
        stages = [
            (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU(), nn.Conv2d(b, b, 3, 1, 1), nn.ReLU())
            for a, b in widths
        ]
        super().__init__(
            *(layer for stage in stages for layer in stage), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
        )

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(super().forward(images), labels)


def loop(ours: bool, model: nn.Module, batches: Any, device: str, compiled: bool = False) -> Callable[[], None]:
    model = torch.compile(model.to(device)) if compiled else model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if ours:
        fabric = Fabric(accelerator=device, devices=1, precision="bf16-mixed")
        model, optimizer = fabric.setup(model, optimizer)
        batches = fabric.setup_dataloader(batches) if isinstance(batches, DataLoader) else batches

    def run() -> None:
        for x, y in batches:
            optimizer.zero_grad()
            if ours:
                fabric.backward(model(x, y))
            else:
                with torch.autocast(device, torch.bfloat16):
                    loss = model(x.to(device), y.to(device))
                loss.backward()
            optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    return run


def peak(run: Callable[[], None]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def measure() -> tuple[list[Row], list[tuple[str, str]]]:
    if not torch.cuda.is_available():
        return [], []
    rows, memory = [], []
    batches = [tuple(torch.randint(VOCABULARY, (2, 32, LENGTH), device="cuda"))] * 10
    for compiled in (False, True):
        work = f"step of a small GPT, bf16-mixed, {'compiled' if compiled else 'eager'}, {torch.cuda.get_device_name()}"
        loops = {name: loop(name == OURS, GPT(), batches, "cuda", compiled) for name in (RAW, OURS)}
        seconds, ratios = interleave(loops, rounds=20)
        rows.append(Row(work, "raw loop", seconds / len(batches), ratios, 1.01))
        memory.append((f"{work}: peak memory over the raw loop's", f"{peak(loops[OURS]) / peak(loops[RAW]):.3f}"))
    options = {"batch_size": None, "num_workers": 2, "persistent_workers": True}
    loops = {name: loop(name == OURS, ConvNet(), DataLoader(Images(), **options), "cuda") for name in (RAW, OURS)}
    seconds, ratios = interleave(loops, rounds=10)
    rows.append(
        Row(
            "step of an image model fed from a host loader",
            "raw loop with plain .to(device)",
            seconds / len(Images()),
            ratios,
            0.90,
        )
    )
    return rows, memory


if __name__ == "__main__":
    rows, memory = measure()
    print(*rows, *(": ".join(row) for row in memory), sep="\n")
    if not rows:
        print("There is no CUDA GPU here.")
