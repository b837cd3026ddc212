"""What a dry run finds, and its text."""

from dataclasses import dataclass
from enum import Enum

LEFT_OUT = (
    "This counts the tensors of rank 0 on a GPU, up to the second optimizer step. It leaves out fragmentation, the\n"
    "CUDA context, NCCL's buffers, kernels' workspaces, torch.compile, later and longer batches, uneven routing to\n"
    "experts, and loading and saving. Keep a tenth of the device free for them."
)


class Part(Enum):
    """What a tensor is for."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    ACTIVATIONS = "activations"
    GATHERED_WEIGHTS = "gathered weights"
    OPTIMIZER_TEMPORARIES = "optimizer temporaries"


@dataclass(frozen=True)
class Estimate:
    """The figures of one strategy, in bytes."""

    layout: str
    ranks: int
    precision: str
    shards_model: bool
    shards_optimizer: bool
    parts: dict[Part, int]
    """What is allocated at the moment of the peak."""
    sent: int
    """What a rank sends in one optimizer step."""

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def fits(self, memory: int) -> bool:
        return self.peak <= memory

    def describe(self, name: str | None, memory: int | None) -> str:
        """The lines that the command prints, with the strategy's name and a device's memory if they were given."""
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        title = f"{name or self.layout} on {ranks}, {self.precision}: peak {show_bytes(self.peak)} on each rank"
        if memory is not None:
            title += f", which {'fits' if self.fits(memory) else 'does not fit'} in {show_bytes(memory)}"
        rows = {part.value: self.parts[part] for part in Part} | {"sent in a step": self.sent}
        lines = [f"  {what:<22}{show_bytes(size):>11}" for what, size in rows.items()]
        return "\n".join([title, *lines, f"  {self._advice()}"])

    def _advice(self) -> str:
        largest = max(Part, key=self.parts.__getitem__)
        return f"The largest part is the {largest.value}: {self._remedy(largest)}."

    def _remedy(self, part: Part) -> str:
        if part is Part.ACTIVATIONS:
            return "checkpoint activations, accumulate over smaller batches, or split sequences with `context=2`"
        if part is Part.GATHERED_WEIGHTS:
            return "split the layers with `tensor=2` or more, or give auto_wrap_policy smaller blocks"
        if part is Part.OPTIMIZER_TEMPORARIES:
            return "give the optimizer `fused=True`, or `foreach=False`"
        if self.shards_model:
            return "shard over more ranks, or use `--strategy fsdp_cpu_offload`"
        if self.ranks == 1:
            return "shard over several devices with `--strategy fsdp`, or train only an adapter"
        if part is Part.OPTIMIZER_STATE and not self.shards_optimizer:
            return "divide it among the ranks with `--strategy zero` or `--strategy fsdp`"
        return "shard the model with `--strategy fsdp`"


def show_bytes(size: int) -> str:
    """A size such as "40.1 GiB"."""
    for unit, bits in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> bits:
            return f"{size / 2**bits:,.1f} {unit}"
    return f"{size} B"
