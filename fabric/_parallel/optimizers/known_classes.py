"""The optimizers that are known to step each parameter by itself, which ZeRO depends on.

Nothing in a class says so, and no trial can prove it. One that takes a norm over all gradients (LAMB), estimates one
step size for all (Prodigy) or stacks its parameters would step wrongly on a rank that sees only some of them.
"""

import inspect

import torch
from torch.optim import Optimizer

_BITSANDBYTES = ("Adagrad", "Adam", "AdamW", "AdEMAMix", "Lion", "RMSprop", "SGD")
_BY_PACKAGE = {
    "apex": {"FusedAdam", "FusedSGD"},
    "bitsandbytes": {
        f"{paged}{name}{bits}" for paged in ("", "Paged") for name in _BITSANDBYTES for bits in ("", "8bit", "32bit")
    },
    "lion_pytorch": {"Lion"},
    "schedulefree": {"AdamWScheduleFree", "RAdamScheduleFree", "SGDScheduleFree"},
    "timm": {"AdaBelief", "Adafactor", "AdamP", "Lars", "Lion", "NAdamW", "RMSpropTF", "SGDP"},
    "torchao": {"Adam4bit", "Adam8bit", "AdamFp8", "AdamW4bit", "AdamW8bit", "AdamWFp8", "_AdamW"},
    "transformers": {"Adafactor", "AdamW"},
}
"""A name counts only in its own package, since anyone may call a class AdamW."""


def is_per_parameter(kind: type) -> bool:
    """Whether this is a known optimizer, or a subclass of one that adds no more than a constructor."""
    kind = class_that_steps(kind)
    return _is_known(kind) and kind not in (Optimizer, torch.optim.LBFGS)


def class_that_steps(kind: type) -> type:
    """The class itself or, if it adds no more than a constructor to a base class, that one."""
    methods = {name for name, value in vars(kind).items() if callable(value) or isinstance(value, property)}
    if "step" in methods and _is_inherited_step(kind):
        methods.remove("step")
    if _is_known(kind) or not methods <= {"__init__"} or len(kind.__bases__) != 1:
        return kind
    return class_that_steps(kind.__bases__[0])


def _is_known(kind: type) -> bool:
    return kind in vars(torch.optim).values() or kind.__name__ in _BY_PACKAGE.get(kind.__module__.partition(".")[0], ())


def _is_inherited_step(kind: type) -> bool:
    """torch's constructor wraps `step` for the profiler, and so puts a base class's method into the subclass."""
    step = inspect.unwrap(vars(kind)["step"])
    return any(step is inspect.unwrap(vars(base)["step"]) for base in kind.__mro__[1:] if "step" in vars(base))
