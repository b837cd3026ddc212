"""What fabric needs to know about a kind of device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fabric._core.config.lightning_hints import ACCELERATOR_ATTRIBUTES, with_hints
from fabric._core.config.settings import Devices
from fabric._core.tensors.tree import move
from fabric.errors import ConfigError

if TYPE_CHECKING:
    from fabric._core.process.spans import Event


@with_hints(ACCELERATOR_ATTRIBUTES)
class Accelerator(ABC):
    """A kind of device. Subclassing is provisional: methods may be added.

    A device that registers with `torch.accelerator` needs no subclass: give its name to `Fabric`.

    Example:
        `Fabric(accelerator=CUDAAccelerator())` is `Fabric(accelerator="cuda")`.
    """

    name: str
    """The name that selects it, and the type of its `torch.device`s."""
    backend = "gloo"
    """The torch.distributed backend for its tensors."""
    pins_memory = False
    """Whether copies to and from the device are faster through pinned host memory."""
    supports_float64 = False
    """Whether the device is known to compute in float64. If not, fabric keeps its own sums in float32."""
    ends_steps = False
    """Whether `end_step` has work to do."""
    ranks_are_threads = False
    """Whether several ranks run in this process, and so share the CPU's global generators."""

    @staticmethod
    @abstractmethod
    def is_available() -> bool:
        """Whether this machine has such a device."""

    @staticmethod
    @abstractmethod
    def auto_device_count() -> int:
        """How many devices `devices="auto"` takes."""

    def devices(self, wanted: Devices) -> list[torch.device]:
        """The devices for a count (-1 for all) or for indices. Does not initialize any of them."""
        present = self.auto_device_count() if self.is_available() else 0
        if not present:
            raise ConfigError(
                f"accelerator={self.name!r} was asked for, but torch {torch.__version__} finds no such device here. "
                "Use accelerator='cpu' or 'auto', or check the driver and the torch build with `fabric doctor`."
            )
        if wanted == -1:
            wanted = present
        indices = list(range(wanted) if isinstance(wanted, int) else wanted)
        if max(indices) >= present:
            raise ConfigError(
                f"devices={wanted if isinstance(wanted, int) else indices} was asked for, but this machine has "
                f"{present} {self.name} device(s). Ask for at most {present}, or for indices below it. To run several "
                "processes on the CPU, add `--accelerator cpu` to `fabric run`, or accelerator='cpu' to Fabric."
            )
        return [torch.device(self.name, index) for index in indices]

    def check_precision(self, name: str) -> None:
        """Raise if the device cannot compute in the precision of this name."""

    def before_launch(self, local_size: int, num_nodes: int) -> None:
        """Called in the process that is about to start the ranks, which inherit its environment."""

    def select(self, device: torch.device) -> torch.device | None:
        """Make `device` this process's current device.

        Returns:
            None, or the device to use instead, if the runtime has bound the process to one under another index.
        """
        return None

    def model(self, device: torch.device) -> str:
        """The device's product name, such as "NVIDIA A100-SXM4-80GB" or "TPU v4"."""
        return self.name

    def random_state(self, device: torch.device) -> Any:
        """The state of the device's generator, in types that a weights-only load accepts."""

    def set_random_state(self, device: torch.device, state: Any) -> None:
        """Restore what `random_state` returned."""

    def seed(self, device: torch.device, seed: int) -> None:
        """Seed the device's generator."""

    def is_capturing(self) -> bool:
        """Whether the device is recording a graph, during which its generator's state cannot be read or set."""
        return False

    def follow_seed(self, device: torch.device) -> None:
        """Called at set-up. Give torch's seed to the device, if `torch.manual_seed` does not reach it."""

    def end_step(self) -> None:
        """Called after each optimizer step."""

    def wait(self, device: torch.device) -> None:
        """Block until the device has finished all queued work."""

    def record_event(self, device: torch.device) -> "Event":
        """Mark, for timing, the point that the device's queued work has reached. By default it is the host's time."""
        from fabric._core.process.spans import HostEvent

        return HostEvent()

    def peak_memory(self, device: torch.device) -> int | None:
        """The most bytes that this process has held on the device, or None if the device does not say."""
        return None

    def to_device_async(self, batch: Any, device: torch.device) -> Callable[[], Any]:
        """Start copying a batch to the device. Returns a function that gives the batch, ready for use."""
        moved = move(batch, device)
        return lambda: moved

    def to_host_async(self, tensor: Tensor) -> Callable[[bool], Tensor | None]:
        """Start copying a tensor to the host, without making the host wait.

        Returns:
            A function `read(wait)` that gives the copy, or None if `wait` is false and the copy is not ready.
        """
        # Without events there is no way to ask whether a value is ready. Callers poll once a step, so answering the
        # second poll delivers it one step late.
        snapshot = tensor.detach().clone()
        was_polled = False

        def read(wait: bool) -> Tensor | None:
            nonlocal snapshot, was_polled
            if wait or was_polled or snapshot.is_cpu:
                snapshot = snapshot.cpu()
                return snapshot
            was_polled = True
            return None

        return read
