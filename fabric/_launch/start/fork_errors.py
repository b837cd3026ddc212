"""Explaining why a forked rank cannot run.

A device's driver and autograd's device threads do not survive a fork. They start earlier than one would think: on CUDA,
with `torch.cuda.is_available()`, or with any backward pass, even on the CPU. The caller cannot see all of that, but
torch marks the forked process, so ranks on a device look for the marks before they start. Ranks on the CPU may never
need what is broken, so they run, and torch's error is explained only if they meet it.
"""

import torch

from fabric._core.tensors import torch_private
from fabric.errors import LaunchError

_AUTOGRAD_ERROR = "autograd's threading in combination with fork"
_DEVICE_ERROR = "in forked subprocess"
_ADVICE = (
    "Restart the process or kernel, and move such calls into the launched function. "
    "In a script, strategy='ddp_spawn' or start_method='spawn' works too."
)


def check_before_fork(device_type: str) -> None:
    """Raise in the caller if it has started CUDA, or the device that the ranks are for."""
    for name in sorted({"cuda", device_type} - {"cpu"}):
        # Not every device's module has these functions.
        if getattr(torch.get_device_module(name), "is_initialized", lambda: False)():
            raise _device_has_started(name)


def check_after_fork(device_type: str) -> None:
    """Raise in a forked rank if it cannot use its device."""
    if device_type != "cpu" and (problem := _autograd_problem() or _device_problem(device_type)):
        raise problem


def explain(error: BaseException) -> BaseException:
    """A LaunchError in place of torch's error about this rank's fork. Any other error is returned as it is."""
    # The same errors also come from a rank's own children, such as loader workers, so the marks are checked too.
    problem = None
    if isinstance(error, RuntimeError) and _AUTOGRAD_ERROR in str(error):
        problem = _autograd_problem()
    elif isinstance(error, RuntimeError) and _DEVICE_ERROR in str(error):
        accelerator = torch.accelerator.current_accelerator()
        problem = _device_problem(accelerator.type) if accelerator else None
    return problem.with_traceback(error.__traceback__) if problem else error


def _autograd_problem() -> LaunchError | None:
    try:
        with torch.enable_grad():
            torch.zeros((), device="cpu", requires_grad=True).backward()
    except RuntimeError as error:
        if _AUTOGRAD_ERROR not in str(error):
            raise
        return LaunchError(
            "A backward pass has already run in the process that called launch(). On a machine with a GPU or another "
            f"accelerator, torch then cannot run one in a forked rank, even on the CPU. {_ADVICE}"
        )
    return None


def _device_problem(device_type: str) -> LaunchError | None:
    return _device_has_started(device_type) if torch_private.is_in_bad_fork(device_type) else None


def _device_has_started(device_type: str) -> LaunchError:
    return LaunchError(
        f"{device_type.upper()} has already started in the process that called launch(), so a forked rank cannot use "
        f"it. A tensor on the device starts it, and so can torch.{device_type}.is_available(). {_ADVICE}"
    )
