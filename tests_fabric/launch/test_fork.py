"""Forking after the device or autograd has started: refused where it cannot work, with advice, and only there."""

import pytest

from tests_fabric.helpers.harness import python

SCRIPT = """
import sys, torch
from fabric import Fabric
from fabric.errors import LaunchError

def backward(fabric=None):
    torch.ones((), requires_grad=True).backward()

def attempt(accelerator, function):
    devices = min(2, torch.cuda.device_count()) if accelerator == "cuda" else 2
    try:
        Fabric(accelerator=accelerator, devices=devices, strategy="ddp_fork").launch(function)
        print("ran")
    except LaunchError as error:
        assert "Restart the process" in str(error) and "ddp_spawn" in str(error), error
        print(str(error).split(" has already")[0])
"""


def outcomes(lines):
    result = python("-c", SCRIPT + "\n".join(lines), timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.cuda
def test_a_query_or_a_backward_pass_spoils_only_the_ranks_that_need_cuda_or_autograd():
    lines = [
        "torch.cuda.is_available()",
        "attempt('cuda', lambda fabric: None)",
        "attempt('cpu', lambda fabric: None)",
        "attempt('cpu', lambda fabric: torch.cuda.init())",
        "backward()",
        "attempt('cuda', lambda fabric: None)",
        "attempt('cpu', lambda fabric: None)",
        "attempt('cpu', backward)",
    ]
    assert outcomes(lines) == ["CUDA", "ran", "CUDA", "A backward pass", "ran", "A backward pass"]


@pytest.mark.npu
def test_a_tensor_on_another_kind_of_device_is_found_too():
    lines = [
        "attempt('npu', backward)",
        "torch.ones(1, device='npu')",
        "attempt('npu', lambda fabric: None)",
        "attempt('cpu', lambda fabric: None)",
    ]
    assert outcomes(lines) == ["ran", "NPU", "ran"]
