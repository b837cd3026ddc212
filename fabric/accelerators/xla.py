"""TPUs, and whatever else torch_xla drives.

XLA is lazy: it records operations in a graph, and compiles and runs them at `torch_xla.sync()`, which "cuts" the
graph. fabric cuts it after each step and before each batch, so that every step is the same graph and is compiled once.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._core.config.optional import installed_version
from fabric._core.config.settings import Devices
from fabric._core.tensors.tree import map_tensors, move
from fabric.accelerators.accelerator import Accelerator
from fabric.errors import ConfigError

_PCI = Path("/sys/bus/pci/devices")
_GOOGLE_VENDOR_ID = 0x1AE0
_TPU_BY_DEVICE_ID = {
    0x27: "TPU v2 or v3",
    0x56: "TPU",
    0x5E: "TPU v4",
    0x62: "TPU v5p",
    0x63: "TPU v5e",
    0x6F: "TPU v6e",
    0x76: "TPU7x",
}
_INSTALL = "pip install 'torch-fabric[xla]' 'torch_xla[tpu]'"
_CUTS_BEFORE_READ = 3  # by then the device has a later step to work on while the host reads a value


class XLAAccelerator(Accelerator):
    """Runs on the devices that `PJRT_DEVICE` names, by default this machine's TPU. Needs torch_xla.

    Example:
        `Fabric(accelerator="xla" if XLAAccelerator.is_available() else "cpu")`
    """

    name = "xla"
    ends_steps = True
    cuts = 0
    """How many times it has cut the graph."""
    _torch_seed: int | None = None

    @staticmethod
    @override
    def is_available() -> bool:
        return device_kind() is not None and _xla_version() is not None

    @staticmethod
    @override
    def auto_device_count() -> int:
        """Does not start the runtime, since only one process can hold a TPU."""
        if not XLAAccelerator.is_available():
            return 0
        if device_kind() != "TPU":
            return int(os.environ.get(f"{device_kind()}_NUM_DEVICES", 1))
        from torch_xla._internal import tpu

        return tpu.num_available_devices()

    @override
    def devices(self, wanted: Devices) -> list[torch.device]:
        version = _xla_version()
        if version is None or version.split(".")[:2] != torch.__version__.split(".")[:2]:
            found = f"torch_xla {version}" if version else "no torch_xla"
            raise ConfigError(
                f"A TPU or other XLA device needs torch and torch_xla of one version, but there is torch "
                f"{torch.__version__} and {found}. Run `{_INSTALL}`, or use accelerator='cpu'. "
                "On torch 2.11 and later, install TorchTPU (torch-tpu) instead, and use accelerator='tpu'."
            )
        if device_kind() is None:
            raise ConfigError(
                "accelerator='xla' was asked for, but this machine has no TPU and PJRT_DEVICE is not set. "
                "Set PJRT_DEVICE=CPU to try XLA on the CPU."
            )
        return super().devices(wanted)

    @override
    def check_precision(self, name: str) -> None:
        if name.startswith("16"):
            raise ConfigError(
                f"precision={name!r} cannot run on XLA: TPUs have no fp16 arithmetic, and its overflow "
                f"test would stall the device at every step. Use precision='bf{name}'."
            )

    @override
    def select(self, device: torch.device) -> None:
        import torch_xla

        torch_xla.device(device.index)
        self.follow_seed(device)

    @override
    def model(self, device: torch.device) -> str:
        from torch_xla import runtime

        if not runtime.is_spmd():
            return _xm().xla_device_kind(device)
        # Under SPMD torch sees one virtual device, for which the runtime has no name.
        kind = device_kind() or self.name
        chips = _tpu_chips()
        return chips[0] if kind == "TPU" and chips else kind

    @override
    def random_state(self, device: torch.device) -> str:
        return str(_xm().get_rng_state(device))  # as text, since it may not fit a signed 64-bit number

    @override
    def set_random_state(self, device: torch.device, state: str) -> None:
        self.seed(device, int(state))

    @override
    def seed(self, device: torch.device, seed: int) -> None:
        _xm().set_rng_state(seed, device)
        self._torch_seed = torch.initial_seed()

    @override
    def follow_seed(self, device: torch.device) -> None:
        if torch.initial_seed() != self._torch_seed:
            self.seed(device, torch.initial_seed())

    @override
    def end_step(self) -> None:
        import torch_xla

        # A cut would advance the generator, and then a save or an evaluation would change the rest of the run.
        state = _xm().get_rng_state()
        torch_xla.sync()
        _xm().set_rng_state(state)
        self.cuts += 1

    @override
    def wait(self, device: torch.device) -> None:
        self.end_step()
        _xm().wait_device_ops()

    @override
    def to_device_async(self, batch: Any, device: torch.device) -> Callable[[], Any]:
        moved = map_tensors(split_rows, move(batch, device))

        def ready_batch() -> Any:
            self.end_step()
            return moved

        return ready_batch

    @override
    def to_host_async(self, tensor: Tensor) -> Callable[[bool], Tensor | None]:
        if tensor.device.type != "xla":
            return super().to_host_async(tensor)
        snapshot = tensor.detach().clone()
        cuts_at_start = self.cuts

        def read(wait: bool) -> Tensor | None:
            if wait and self.cuts == cuts_at_start:
                self.end_step()  # or its graph, collectives and all, would run now and again at the cut
            return snapshot.cpu() if wait or self.cuts >= cuts_at_start + _CUTS_BEFORE_READ else None

        return read


class TPUAccelerator(XLAAccelerator):
    """What `"tpu"` names where TorchTPU is not loaded: XLA, provided that it would run on a TPU."""

    @staticmethod
    @override
    def is_available() -> bool:
        return _has_tpu() and device_kind() == "TPU"

    @override
    def devices(self, wanted: Devices) -> list[torch.device]:
        if _has_tpu() and installed_version("torch_tpu") and not _xla_version():
            raise ConfigError(
                "This machine has a TPU and TorchTPU is installed, but torch has not loaded it. "
                "Unset TORCH_DEVICE_BACKEND_AUTOLOAD, and check that TorchTPU supports this TPU and this torch."
            )
        has_runtime = _xla_version() or installed_version("torch_tpu")
        if has_runtime and not self.is_available():
            cause = f"PJRT_DEVICE is {device_kind()!r}" if _has_tpu() else "this machine has none"
            raise ConfigError(
                f"accelerator='tpu' was asked for, but {cause}. "
                "Use accelerator='xla' for whatever PJRT_DEVICE names, such as CPU."
            )
        return super().devices(wanted)


def device_kind() -> str | None:
    """The kind of device that torch_xla would use. Imports nothing, and makes no network call."""
    return os.environ.get("PJRT_DEVICE") or ("TPU" if _has_tpu() else None)


def split_rows(tensor: Tensor) -> Tensor:
    """Under SPMD, shard a tensor's rows over the devices, if they divide evenly and it has no sharding yet."""
    import torch_xla.distributed.spmd as xs

    mesh = xs.get_global_mesh()
    has_rows = tensor.device.type == "xla" and tensor.dim() and tensor.numel()
    if mesh is not None and has_rows and len(tensor) % mesh.size() == 0 and not layout(tensor):
        xs.mark_sharding(tensor, mesh, (0, *[None] * (tensor.dim() - 1)))
    return tensor


def layout(tensor: Tensor) -> str:
    """A tensor's SPMD sharding specification, or an empty string if it has none yet."""
    import torch_xla

    return torch_xla._XLAC._get_xla_sharding_spec(tensor)


def _has_tpu() -> bool:
    return bool(_tpu_chips())


def _tpu_chips() -> list[str]:
    """The names of the TPU chips on the PCI bus."""
    google_slots = [file.parent for file in _PCI.glob("*/vendor") if int(file.read_text(), 16) == _GOOGLE_VENDOR_ID]
    device_ids = [int((slot / "device").read_text(), 16) for slot in google_slots]
    return [_TPU_BY_DEVICE_ID[device_id] for device_id in device_ids if device_id in _TPU_BY_DEVICE_ID]


def _xla_version() -> str | None:
    return installed_version("torch_xla")  # importing a torch_xla that does not match torch would crash


def _xm() -> Any:
    import torch_xla.core.xla_model as xm

    return xm


# Lightning's flags.
_XLA_AVAILABLE = _XLA_GREATER_EQUAL_2_1 = _xla_version() is not None
