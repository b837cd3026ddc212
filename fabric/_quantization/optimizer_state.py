"""The state of low-bit optimizers: above all saving and loading torchao's, whose tensors wrap codes and scales.

Under FSDP each rank quantizes its own shard in blocks, or keeps it in floating point if its size does not suit. So the
shards do not add up to one quantized tensor. They are saved as they are, each as one row of a few plain DTensors, with
a description of each. A rank that finds its own shard there gets it back bit for bit. Any other dequantizes the shards
that overlap its own, and quantizes that as its optimizer would.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fabric._core.config.optional import is_instance
from fabric._core.tensors import quantized, shards, tree
from fabric._core.tensors.flat import as_bytes
from fabric._core.tensors.torch_private import dtensor_like, unwrap_subclass, wrap_subclass

_SHARDS = "__quantized_shards__"
_PLAIN = "values"
"""The name of the only tensor of a shard that is not quantized."""
_SIGNED = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}
"""The state that torchao's optimizers quantize."""


def is_bitsandbytes(optimizer: Optimizer) -> bool:
    """Whether this is one of bitsandbytes' optimizers, whose state is plain tensors, each of a dtype of its own."""
    return is_instance(optimizer, "bitsandbytes.optim.optimizer", "Optimizer8bit")


def create_bfloat16_shards(optimizer: Any) -> None:
    """Before a step, make the state of new bfloat16 DTensors. torchao's own would claim two dtypes, and fail."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            is_new = parameter.grad is not None and not optimizer.state.get(parameter)
            if is_new and parameter.dtype == torch.bfloat16 and shards.is_sharded(parameter):
                local = shards.to_local(parameter).detach()
                keys = [key for key in _SIGNED if group["amsgrad"] or key != "max_exp_avg_sq"]
                state = {key: dtensor_like(parameter, optimizer._new_buffer(local, _SIGNED[key])) for key in keys}
                optimizer.state[parameter] = {"step": torch.tensor(0.0), **state}


# Saving


def with_plain_shards(state_dict: Any, all_gather: Callable[[Any], list[Any]]) -> Any:
    """The state dict, with a description in place of each DTensor that has a quantized shard. All ranks call this."""
    sharded = {path: leaf for path, leaf in tree.leaves(state_dict) if shards.is_sharded(leaf)}
    own = [path for path, leaf in sharded.items() if quantized.is_quantized_wrapper(shards.to_local(leaf))]
    paths = {path for theirs in all_gather(own) for path in theirs}
    if not paths:
        return state_dict
    by_rank = all_gather({path: _describe(sharded[path]) for path in paths})

    def replace(path: tree.Path, leaf: Any) -> Any:
        if path not in paths:
            return leaf
        by_row = {theirs[path]["row"]: theirs[path] for theirs in by_rank}
        return _as_rows(leaf, [by_row[row] for row in range(len(by_row))])

    return tree.map_leaves(replace, state_dict)


def _inner(local: Tensor) -> tuple[dict[str, Tensor], Any]:
    return unwrap_subclass(local) if quantized.is_wrapper(local) else ({_PLAIN: local}, None)


def _describe(tensor: Any) -> dict[str, Any]:
    local, mesh = shards.to_local(tensor), tensor.device_mesh
    inner, context = _inner(local)
    row = 0
    for size, index, dim in zip(mesh.shape, mesh.get_coordinate(), shards.shard_dims(tensor), strict=True):
        if dim is not None:
            row = row * size + index
    return {
        "row": row,
        "bounds": shards.shard_bounds(tensor),
        "class": type(local) if quantized.is_wrapper(local) else None,
        "context": context,
        "tensors": {name: (tuple(part.shape), part.dtype) for name, part in inner.items()},
    }


def _as_rows(tensor: Any, descriptions: list[dict[str, Any]]) -> dict[str, Any]:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    local = shards.to_local(tensor)
    inner, _ = _inner(local)
    placements = [Replicate() if dim is None else Shard(0) for dim in shards.shard_dims(tensor)]
    widths: dict[str, int] = {}
    for description in descriptions:
        for name, (shape, dtype) in description["tensors"].items():
            widths[name] = max(widths.get(name, 1), math.prod(shape) * dtype.itemsize)
    rows = {}
    for name, width in widths.items():
        row = as_bytes(inner[name].contiguous()) if name in inner else torch.empty(0, dtype=torch.uint8)
        if len(row) < width:
            row = torch.nn.functional.pad(row.to(local.device), (0, width - len(row)))
        rows[name] = DTensor.from_local(row[None], tensor.device_mesh, placements, run_check=False)
    return {_SHARDS: descriptions, "shape": tuple(tensor.shape), "rows": rows}


# Loading


def is_quantized_state(optimizer: Optimizer, key: Any, saved: Any) -> bool:
    """Whether this entry of a parameter's saved state is quantized, or is to be."""
    if isinstance(saved, Mapping):
        return _SHARDS in saved
    return quantized.is_quantized_wrapper(saved) or (key in _SIGNED and quantizes_state(optimizer))


def saved_shape(saved: Any) -> tuple[int, ...]:
    """The shape of the values that such an entry stands for."""
    return tuple(saved["shape"] if isinstance(saved, Mapping) else saved.shape)


def read(optimizer: Optimizer, parameter: Tensor, key: Any, saved: Any) -> Tensor:
    """This rank's part of such an entry, on the CPU, in the form that this optimizer gives it."""
    bounds = shards.shard_bounds(parameter)
    dtype = torch.float32 if parameter.dtype == torch.float16 else parameter.dtype  # fp16 is stepped in fp32
    local = _new_state(optimizer, key, bounds[1], dtype)
    held = _saved_shards(saved, bounds)
    if len(held) == 1 and held[0][0] == bounds and type(held[0][1]) is type(local):
        local = held[0][1]
    elif held:
        values = torch.empty(bounds[1], dtype=torch.float32, device="cpu")
        for their_bounds, shard in held:
            overlap = _overlap(bounds, their_bounds)
            floats = shard.dequantize() if quantized.is_wrapper(shard) else shard
            values[_relative(overlap, bounds)] = floats[_relative(overlap, their_bounds)]
        local.copy_(values)
    return dtensor_like(parameter, local) if shards.is_sharded(parameter) else local


def quantizes_state(optimizer: Optimizer) -> bool:
    """Whether this is one of torchao's optimizers."""
    return hasattr(optimizer, "_new_buffer") and hasattr(optimizer, "_subclass_zeros")


def _new_state(optimizer: Any, key: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    like = torch.empty(shape, dtype=dtype, device="cpu")
    return optimizer._new_buffer(like, _SIGNED[key]) if key in _SIGNED and quantizes_state(optimizer) else like


def _saved_shards(saved: Any, bounds: shards.ShardBounds) -> list[tuple[shards.ShardBounds, Tensor]]:
    """Copies of the saved shards that overlap these bounds."""
    if isinstance(saved, Mapping):
        wanted = [shard for shard in saved[_SHARDS] if math.prod(_overlap(bounds, shard["bounds"])[1])]
        return [(shard["bounds"], _read_row(saved["rows"], shard)) for shard in wanted]
    if quantized.is_wrapper(saved):
        return [(shards.shard_bounds(saved), quantized.map_inner(torch.clone, saved))]
    return [(bounds, saved[shards.slices(bounds)].clone())]


def _read_row(rows: Mapping[str, Any], description: Mapping[str, Any]) -> Tensor:
    inner, row = {}, description["row"]
    for name, (shape, dtype) in description["tensors"].items():
        data = rows[name][slice(row, row + 1), slice(0, math.prod(shape) * dtype.itemsize)]
        inner[name] = data[0].clone().view(dtype).view(shape)
    if description["class"] is None:
        return inner[_PLAIN]
    return wrap_subclass(description["class"], inner, description["context"], description["bounds"][1])


def _overlap(first: shards.ShardBounds, second: shards.ShardBounds) -> shards.ShardBounds:
    spans = list(zip(shards.slices(first), shards.slices(second), strict=True))
    offsets = tuple(max(a.start, b.start) for a, b in spans)
    return offsets, tuple(max(min(a.stop, b.stop) - start, 0) for (a, b), start in zip(spans, offsets, strict=True))


def _relative(inner: shards.ShardBounds, outer: shards.ShardBounds) -> tuple[slice, ...]:
    return shards.slices((tuple(a - b for a, b in zip(inner[0], outer[0], strict=True)), inner[1]))
