"""Attributes that Lightning's classes have and ours lack. Reading one says what to use.

They are descriptors, because a `__getattr__` would hide any `AttributeError` that is raised inside a property.
"""

from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar

C = TypeVar("C", bound=type)


class Lacking:
    """An attribute that is not there. A subclass or an instance may still define its own."""

    def __init__(self, name: str, hint: str) -> None:
        self._name, self._hint = name, hint

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} has no {self._name!r}. {self._hint}")


def with_hints(hints: Mapping[str, str]) -> Callable[[C], C]:
    """Decorate a class, with a hint for each attribute that it lacks."""

    def decorate(kind: C) -> C:
        for name, hint in hints.items():
            setattr(kind, name, Lacking(name, hint))
        return kind

    return decorate


def _by_name(hints: dict[str, str]) -> dict[str, str]:
    return {name: hint for names, hint in hints.items() for name in names.split()}


STRATEGY_HOOKS = _by_name(
    {
        "save_checkpoint": "Use fabric.save().",
        "load_checkpoint": "Use fabric.load() or fabric.load_raw().",
        "get_module_state_dict": "Use fabric.full_state_dict(model).",
        "load_module_state_dict": "Use model.load_state_dict(), which takes full tensors under every strategy.",
        "get_optimizer_state": "Use fabric.save(), which has all ranks' state.",
        "setup_module setup_module_and_optimizers setup_optimizer": (
            "Use fabric.setup(). A strategy of your own overrides parallelize() and optimizer_step()."
        ),
        "setup_environment": "Use fabric.launch(). A strategy of your own overrides connect().",
        "process_dataloader": "Use fabric.setup_dataloaders().",
        "module_to_device": "Use fabric.to_device(module).",
        "module_init_context module_sharded_context": "Use fabric.init_module().",
        "tensor_init_context": "Use fabric.init_tensor().",
        "backward": "Use fabric.backward().",
        "clip_gradients_norm clip_gradients_value": "Use fabric.clip_gradients().",
        "register_strategies": "Pass an instance of your strategy to Fabric(strategy=...).",
        "teardown": "Leave it out: the job is closed when the process ends.",
    }
)
"""The methods of Lightning's strategies that nothing here has or calls."""

STRATEGY_ATTRIBUTES = _by_name(
    {
        "checkpoint_io": "Use fabric.save() and fabric.load(), which are atomic and take any fsspec URL.",
        "cluster_environment": "Use fabric.global_rank, local_rank, node_rank and world_size.",
        "launcher _start_method": "Use strategy.start_method, and fabric.launch().",
        "mixed_precision_config": "Use strategy.param_dtype and strategy.reduce_dtype.",
        "_ddp_kwargs _fsdp_kwargs": "Pass those arguments to the strategy's constructor.",
        "_state_dict_type": "Use strategy.sharded_checkpoints.",
    }
)

FABRIC_ATTRIBUTES = {
    "run": "Write `def train(fabric): ...`, and call fabric.launch(train).",
    "sharded_model": "Use `with fabric.init_module():`.",
    "_connector": "Use fabric.strategy, fabric.accelerator and fabric.strategy.precision.",
    "_setup_dataloader": "Use fabric.setup_dataloader().",
}

ACCELERATOR_ATTRIBUTES = _by_name(
    {
        "setup_device": "Use fabric.launch(). An accelerator of your own overrides select().",
        "get_parallel_devices parse_devices": "Use accelerator.devices().",
        "register_accelerators": "Pass an instance of your accelerator to Fabric(accelerator=...).",
        "teardown": STRATEGY_HOOKS["teardown"],
    }
)
