"""One trial, on each of its ranks: train, save, resume, and compare with plain PyTorch in float64 on the CPU.

What is compared is each step's gradient norm, and the trained model's output. Every rank has both, so each checks its
own, and no shard needs to be gathered. The optimizer is SGD with momentum, since Adam would magnify rounding errors.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from fabric._cli.self_test.model import Transformer, sequences
from fabric._cli.self_test.progress import Outcome, Progress
from fabric._core.config.settings import TPU_DEVICE_TYPES
from fabric.fabric import Fabric

_STEPS, _STEPS_BEFORE_SAVE = 4, 2
_MAX_NORM = 0.5
_TOLERANCES = {
    "64-true": 1e-10,
    "32-true": 1e-4,
    "16-mixed": 1e-2,
    "16-true": 1e-2,
    "bf16-mixed": 5e-2,
    "bf16-true": 5e-2,
    "fp8-mixed": 2e-1,
}
"""Several times the difference that rounding makes."""


@dataclass(frozen=True)
class Run:
    """What a run has computed, in float64 on the CPU."""

    norms: Tensor
    output: Tensor

    def difference_from(self, expected: "Run") -> float:
        """The largest relative difference, over the output and the steps that both have taken. Never NaN."""
        of_norms = (self.norms / expected.norms[-len(self.norms) :] - 1).abs().max()
        of_output = (self.output - expected.output).norm() / expected.output.norm()
        return torch.maximum(of_norms, of_output).nan_to_num(math.inf, math.inf).item()


def run_trial(fabric: Fabric, ranks: int, checkpoint: Path, progress: Progress) -> Outcome:
    """Every rank calls this, and gets the same outcome."""

    def begin(stage: str) -> None:
        if fabric.is_global_zero:
            progress.write(stage)

    begin("set-up")
    state = _set_up(fabric, ranks, seed=0)
    begin("training")
    batches = iter(state["loader"])
    norms = _train(fabric, state, itertools.islice(batches, _STEPS_BEFORE_SAVE))
    begin("the save")
    fabric.save(checkpoint, state)
    begin("training")
    norms += _train(fabric, state, batches)
    uninterrupted = _evaluate(state["model"], norms, fabric.device)

    begin("the resume")
    state = _set_up(fabric, ranks, seed=1)
    fabric.load(checkpoint, state)
    resumed = _evaluate(state["model"], _train(fabric, state, state["loader"]), fabric.device)

    begin("the comparison")
    own = (uninterrupted.difference_from(plain_run(ranks)), resumed.difference_from(uninterrupted))
    difference, resume_difference = map(max, zip(*fabric.strategy.comm.all_gather_object(own), strict=True))
    return _judge(difference, resume_difference, fabric.strategy.precision.precision, fabric.device.type)


@functools.cache
def plain_run(ranks: int) -> Run:
    """The same training with no Fabric, on the whole of each batch."""
    model = Transformer(seed=0).double()
    optimizer, norms = _optimizer(model), []
    for tokens, positions, labels in _loader(ranks, parts=1):
        optimizer.zero_grad()
        cross_entropy(model(tokens, positions).flatten(0, 1), labels.flatten()).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), _MAX_NORM))
        optimizer.step()
    return _evaluate(model, norms, torch.device("cpu"))


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def _loader(ranks: int, parts: int) -> DataLoader[Any]:
    global_batch_size = 4 * ranks
    return DataLoader(sequences(_STEPS * global_batch_size), batch_size=global_batch_size // parts)


def _set_up(fabric: Fabric, ranks: int, seed: int) -> dict[str, Any]:
    model = Transformer(seed)
    model, optimizer = fabric.setup(model, _optimizer(model))
    loader = fabric.setup_dataloader(_loader(ranks, parts=fabric.data_world_size))
    return {"model": model, "optimizer": optimizer, "loader": loader}


def _train(fabric: Fabric, state: dict[str, Any], batches: Iterable[Any]) -> list[Any]:
    """Take a step on each batch, and return the gradient norms."""
    model, optimizer, norms = state["model"], state["optimizer"], []
    for batch in batches:
        with fabric.context_parallel(batch) as (tokens, positions, labels):
            fabric.backward(cross_entropy(model(tokens, positions).flatten(0, 1), labels.flatten()))
        norms.append(fabric.clip_gradients(model, optimizer, max_norm=_MAX_NORM))
        optimizer.step()
        optimizer.zero_grad()
    return norms


@torch.no_grad()
def _evaluate(model: nn.Module, norms: list[Tensor], device: torch.device) -> Run:
    tokens, positions, _ = sequences(4).tensors
    output = model(tokens.to(device), positions.to(device))
    return Run(torch.stack(norms).cpu().double(), output.cpu().double())


def _judge(difference: float, resume_difference: float, precision: str, device_type: str) -> Outcome:
    tolerance = _TOLERANCES[precision]
    if device_type in TPU_DEVICE_TYPES:  # a TPU multiplies fp32 matrices in bf16
        tolerance = max(tolerance, _TOLERANCES["bf16-mixed"])
    # Only the CPU's kernels are known to give the same bits each time.
    resume_tolerance = 0 if device_type == "cpu" else tolerance
    reason = ""
    if difference > tolerance:
        reason = f"It differs from plain PyTorch by more than {tolerance:.0e}."
    elif resume_difference > resume_tolerance:
        reason = "The resumed run differs from the one that did not stop."
    return Outcome("FAILED" if reason else "ok", reason, difference, resume_difference)
