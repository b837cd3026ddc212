"""Finding a TPU, with a made-up PCI bus, and saying what is missing. tests_fabric/xla runs XLA itself."""

import pytest
import torch

from fabric import Fabric
from fabric.accelerators import XLAAccelerator, xla
from fabric.errors import ConfigError


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(device_id, torch_xla):
        (tmp_path / "slot").mkdir()
        (tmp_path / "slot" / "vendor").write_text("0x1ae0\n")
        (tmp_path / "slot" / "device").write_text(f"{device_id}\n")
        monkeypatch.setattr(xla, "_xla_version", lambda: torch_xla)

    monkeypatch.setattr(xla, "_PCI", tmp_path)
    monkeypatch.delenv("PJRT_DEVICE", raising=False)
    return build


TPU_V4, NETWORK_CARD = "0x005e", "0x0042"


def test_auto_finds_a_tpu(machine, monkeypatch):
    machine(TPU_V4, torch.__version__)
    monkeypatch.setattr(XLAAccelerator, "auto_device_count", staticmethod(lambda: 1))
    assert Fabric().device == torch.device("xla", 0)
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    assert Fabric().device.type != "xla"
    with pytest.raises(ConfigError, match="PJRT_DEVICE is 'CPU'"):
        Fabric(accelerator="tpu")


@pytest.mark.parametrize("accelerator", ["auto", "tpu"])
@pytest.mark.parametrize(("version", "found"), [(None, "no torch_xla"), ("2.1.0", "torch_xla 2.1.0")])
def test_a_tpu_without_the_right_torch_xla_says_what_to_install(machine, accelerator, version, found):
    machine(TPU_V4, version)
    with pytest.raises(ConfigError, match=rf"{found}.*torch-fabric\[xla\]"):
        Fabric(accelerator=accelerator)


def test_other_google_hardware_is_not_a_tpu(machine):
    machine(NETWORK_CARD, torch.__version__)
    assert Fabric().device.type != "xla" and not XLAAccelerator.is_available()
    with pytest.raises(ConfigError, match="has none"):
        Fabric(accelerator="tpu")
    with pytest.raises(ConfigError, match="PJRT_DEVICE=CPU"):
        Fabric(strategy="xla")
