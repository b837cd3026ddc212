"""From a saved tree back into the caller's objects: first check all of it, then change anything."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint.capture import is_stateful, name_of, plain_key
from fabric._checkpoint.reading import in_memory, is_tensor
from fabric._checkpoint.version import KEY
from fabric._core import seeds, shards, tree
from fabric._step import progress
from fabric._step.module import original
from fabric._step.optimizer import find_ledger
from fabric._step.scale import LossScale
from fabric._step.step import Step
from fabric.errors import CheckpointError, CheckpointKeyError


class Restore:
    """One load. `plan` raises if the checkpoint does not fit; only `try_objects` and `apply` change anything."""

    def __init__(self, source: str, strict: bool, mapped: bool, step: Step) -> None:
        """`mapped` says that tensors may be views of the file, and must be copied if they are kept."""
        self._source, self._strict, self._mapped, self._step = source, strict, mapped, step
        self._changes: list[Callable[[], Any]] = []
        self._objects: list[tuple[Any, Any, tree.Path]] = []
        self._undo: list[tuple[Any, Any]] = []
        self._optimizers: dict[str, Optimizer] = {}

    def plan(self, state: Any, saved: Any, path: tree.Path = ()) -> dict[Any, Any]:
        """Plan the load into a container of the caller's, and return what the checkpoint has beside."""
        wanted, found = dict(tree.children(state) or ()), tree.children(saved)
        if found is None or isinstance(state, Mapping) != isinstance(saved, Mapping):
            raise self._misfit(path, f"is a {type(saved).__name__} there, but a {type(state).__name__} here")
        left = dict(found)
        if self._strict and (missing := [key for key in wanted if key not in left]):
            raise CheckpointKeyError(
                f"{self._source} lacks {tree.show_path((*path, missing[0]), 'state')}. Its keys there are "
                f"{[key for key in left if key != KEY][:20]}. Pass strict=False to load the rest, or use "
                "fabric.load_raw() for a file that holds a bare state dict."
            )
        for key in filter(left.__contains__, wanted):
            value, there = wanted[key], left.pop(key)
            if _is_live(value):
                self.plan_object(value, there, (*path, key))
            elif _holds_live(value):
                if rest := self.plan(value, there, (*path, key)):
                    left[key] = rest
            elif not isinstance(state, tuple):
                self._changes.append(
                    lambda key=key, there=there: state.__setitem__(key, self._merged(state[key], there))
                )  # type: ignore[misc]
            elif isinstance(value, Tensor | dict | list):
                self._changes.append(lambda value=value, there=there: self._merged(value, there))  # type: ignore[misc]
            elif value != there:
                raise self._misfit((*path, key), "lies in a tuple, which cannot be changed; use a list")
        return left

    def plan_object(self, value: Any, saved: Any, path: tree.Path) -> None:
        """Plan the load into a module, an optimizer, or another object that keeps its identity."""
        if isinstance(value, nn.Module):
            self._plan_module(original(value), saved, path)
        elif isinstance(value, Optimizer):
            self._plan_optimizer(value, saved, path)
        elif isinstance(value, torch.Generator):
            self._changes.append(lambda: value.set_state(self._read(saved)))
        elif isinstance(value, Tensor):
            if not is_tensor(saved) or saved.shape != value.shape:
                raise self._misfit(
                    path, f"has shape {list(getattr(saved, 'shape', ()))} there, but {list(value.shape)} here"
                )
            self._changes.append(lambda: self._merged(value, saved))
        else:
            self._objects.append((value, saved, path))

    def _plan_module(self, module: nn.Module, saved: Any, path: tree.Path) -> None:
        if not isinstance(saved, Mapping):
            raise self._misfit(path, f"is a {type(saved).__name__} there, not a module's state dict")
        live = module.state_dict(keep_vars=True)
        keys = {plain_key(key): key for key in live}
        found = {keys.get(plain_key(str(key)), key): value for key, value in saved.items()}
        given = {id(live[key]): value for key, value in found.items() if key in live}
        found |= {
            key: given[id(value)] for key, value in live.items() if key not in found and id(value) in given
        }  # tied
        shapes = {
            key: f"has shape {list(getattr(value, 'shape', ()))} there, but {list(live[key].shape)} here"
            for key, value in found.items()
            if isinstance(live.get(key), Tensor) and not nn.parameter.is_lazy(live[key])
            if not is_tensor(value) or value.shape != live[key].shape
        }
        odd = [key for key in (*live, *found) if (key in live) != (key in found)] if self._strict else []

        def state_dict() -> Any:
            result: Any = OrderedDict(
                (key, self._for(live.get(key), value, copied=True)) for key, value in found.items()
            )
            result._metadata = getattr(saved, "_metadata", None)
            return result

        if (shapes or odd) and not _accepts(module, state_dict, self._strict, [*shapes, *odd]):
            if shapes:
                raise self._misfit((*path, next(iter(shapes))), next(iter(shapes.values())))
            missing, extra = [key for key in odd if key in live], [key for key in odd if key in found]
            raise CheckpointKeyError(
                f"{self._source} does not fit {tree.show_path(path, 'state') if path else 'the model'}: missing keys "
                f"{missing[:8]}, unexpected keys {extra[:8]}. Build the same model, or pass strict=False."
            )

        def load() -> None:
            values = state_dict()
            for key, tensor in live.items():
                if isinstance(tensor, Tensor) and tensor.is_meta and key in values and not shards.is_sharded(tensor):
                    filled = values[key].to(tensor.dtype)  # not copied, so that set-up can shard it page by page
                    torch.utils.swap_tensors(
                        tensor,
                        nn.Parameter(filled, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else filled,
                    )
                    values[key] = tensor.detach()
            module.load_state_dict(values, strict=self._strict)

        self._changes.append(load)

    def _plan_optimizer(self, optimizer: Optimizer, saved: Any, path: tree.Path) -> None:
        ledger = find_ledger(optimizer)
        self._optimizers[name_of(path)] = optimizer
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            self._objects.append((optimizer, saved, path))  # a layout of its own
            return
        there, here = (
            [len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)
        )
        if there != here:
            raise self._misfit(path, f"has groups of {there} parameters there, but of {here} here")
        if self._strict and not optimizer.defaults.keys() - _IMPLEMENTATION <= saved["param_groups"][0].keys():
            lacking = sorted(optimizer.defaults.keys() - _IMPLEMENTATION - saved["param_groups"][0].keys())
            raise self._misfit(
                path, f"is the state of another optimizer than {type(optimizer).__name__}: it lacks {lacking}"
            )
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        parameters = dict(zip(indices, (p for group in optimizer.param_groups for p in group["params"]), strict=True))
        for index, parameter in parameters.items():
            for name in (
                ("exp_avg", "momentum_buffer", "square_avg", "sum") if "torch" in type(optimizer).__module__ else ()
            ):
                if is_tensor(value := saved["state"].get(index, {}).get(name)) and value.shape != parameter.shape:
                    raise self._misfit(
                        (*path, "state", index, name), f"has shape {list(value.shape)}, unlike its parameter"
                    )

        def load() -> None:
            state = {
                index: tree.map_leaves(
                    lambda at, leaf, p=parameters.get(index): self._for(None if at == ("step",) else p, leaf), values
                )  # type: ignore[misc]
                for index, values in saved["state"].items()
                if ledger is None or index not in parameters or ledger.update.owns(parameters[index])
            }
            optimizer.load_state_dict(
                {**self._read({key: saved[key] for key in saved if key != "state"}), "state": state}
            )

        self._changes.append(load)

    def try_objects(self) -> None:
        """Load the objects that alone can tell whether a state fits. `undo` takes that back."""
        for value, saved, path in self._objects:
            self._undo.append((value, copy.deepcopy(value.state_dict())))
            try:
                value.load_state_dict(self._read(saved))
            except Exception as error:
                cause = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
                raise CheckpointError(
                    f"{self._source} cannot be loaded into {tree.show_path(path, 'state')}. {cause}"
                ) from None

    def undo(self) -> None:
        """Put back what `try_objects` changed."""
        for value, before in self._undo:
            value.load_state_dict(before)

    def apply(self, extras: dict[str, Any] | None) -> None:
        """Make the planned changes. `extras` is the checkpoint's `__fabric__`."""
        with torch.no_grad():
            for change in self._changes:
                change()
        step, ranks = self._step, self._read(extras["ranks"]) if extras and self._optimizers else []
        for name, optimizer in self._optimizers.items():
            if (ledger := find_ledger(optimizer)) is not None:
                common = extras["optimizers"].get(name) if extras else None
                common = common and {
                    key: part if key == "gradients" else self._read(part) for key, part in common.items()
                }
                progress.restore(step, ledger, common, [own["optimizers"].get(name) for own in ranks])
        if extras and self._optimizers:
            if step.scale and extras["loss_scale"]:
                step.scale = LossScale(**extras["loss_scale"])
            self._restore_random([own["random"] for own in ranks])

    def _restore_random(self, states: list[dict[str, Any]]) -> None:
        strategy = self._step.strategy
        accelerator, device = strategy.accelerator, strategy.root_device
        fresh = seeds.derive(states[0]["torch"].numpy().tobytes().hex(), *strategy.data_ranks)
        own = states[strategy.global_rank] if len(states) == strategy.world_size else {}
        if own:
            seeds.set_host_state(own)
        else:
            seeds.seed_host(fresh)
        if accelerator.name in own:
            accelerator.set_random_state(device, own[accelerator.name])
        else:
            accelerator.seed(device, fresh)

    def _read(self, saved: Any) -> Any:
        return in_memory(saved, self._mapped)

    def _for(self, live: Any, saved: Any, copied: bool = False) -> Any:
        """A saved value, cut as the live tensor is. With `copied`, the caller will not keep it."""
        if shards.is_sharded(live) and is_tensor(saved) and saved.shape == live.shape:
            return shards.shard_like(saved, live)
        return in_memory(saved, self._mapped and not copied)

    def _merged(self, value: Any, saved: Any) -> Any:
        """The saved value, put into `value` itself where that can hold it, for the caller may have other references."""
        if isinstance(value, Tensor) and is_tensor(saved):
            if value.shape == saved.shape and (
                _is_live(value) or (value.dtype == saved.dtype and value.is_contiguous())
            ):
                return value.copy_(self._for(value, saved, copied=True))
            return self._read(saved).to(value.device)
        if isinstance(value, MutableMapping) and isinstance(saved, Mapping):
            for key in [key for key in value if key not in saved] if self._strict else ():
                del value[key]
            for key, inner in saved.items():
                value[key] = self._merged(value.get(key), inner)
            return value
        if isinstance(value, list) and isinstance(saved, list):
            olds = value if len(value) == len(saved) == len(set(map(id, value))) else [None] * len(saved)
            value[:] = map(self._merged, olds, saved)
            return value
        return self._read(saved)

    def _misfit(self, path: tree.Path, how: str) -> CheckpointError:
        what = tree.show_path(path, "state")
        return CheckpointError(f"{self._source} does not fit: {what} {how}. Build the same objects that were saved.")


# Options that torch has added over the years, and fills in itself when a state lacks them.
_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"}


def _is_live(value: Any) -> bool:
    return is_stateful(value) or isinstance(value, torch.Generator | nn.Parameter) or shards.is_sharded(value)


def _holds_live(value: Any) -> bool:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return any(_is_live(item) or _holds_live(item) for item in inner)


def _accepts(module: nn.Module, state_dict: Callable[[], Any], strict: bool, keys: list[Any]) -> bool:
    """A module with loading code of its own may rename or resize. Find out on a copy."""
    custom = tuple(
        f"{name}." if name else ""
        for name, inner in module.named_modules()
        if type(inner)._load_from_state_dict is not nn.Module._load_from_state_dict
        or type(inner).load_state_dict is not nn.Module.load_state_dict
        or inner._load_state_dict_pre_hooks
        or inner._load_state_dict_post_hooks
    )
    if not all(str(key).startswith(custom) for key in keys):
        return False
    try:
        copy.deepcopy(module).load_state_dict(state_dict(), strict=strict)
    except Exception:
        return False
    return True
