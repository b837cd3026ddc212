"""The report of `fabric inspect`: what a checkpoint holds, without reading its tensors or running its pickles."""

import json
import pickletools
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from typing_extensions import override

from fabric._checkpoint import manifest, numbered, reading, safe_values, single_file
from fabric._checkpoint.lazy_tensor import is_tensor
from fabric._checkpoint.storage import StoragePath, damaged, wrap_errors
from fabric._checkpoint.version import KEY
from fabric._core import tree

_KINDS = {"zip": "torch file", "pickle": "torch file, in the old form", "safetensors": "safetensors file"}


class _Unread:
    """Stands in for a pickled object."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Unread":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass

    @override
    def __repr__(self) -> str:
        return f"{type(self).__name__} (needs weights_only=False)"


def describe(place: StoragePath, verify: bool, weights_only: bool) -> Iterator[str]:
    """The lines of a report. Raises if the checkpoint is damaged."""
    with wrap_errors("read", place):
        folder = place.kind() == "directory"
        if folder and not manifest.holds_checkpoint(place) and (found := numbered.listing(place)):
            yield f"{place} holds steps {', '.join(str(step) for step, _ in reversed(found))}. The newest:"
            place = place / found[0][1]
            folder = place.kind() == "directory"
        readable = place.readable()
        checked = verify and reading.verify(place)
        saved = reading.read(place, lambda file: _outline(file, weights_only), weights_only=weights_only)
        yield f"{place}: {'sharded folder' if folder else _KINDS[single_file.format_of(readable)]}"
    if verify:
        yield f"checksums: {'ok' if checked else 'none in this file'}"
    else:
        yield "checksums: not checked"
    entries = dict(saved) if isinstance(saved, Mapping) else {"(value)": saved}
    if extras := entries.pop(KEY, None):
        scale = f", loss scale {extras['loss_scale']['value']}" if extras["loss_scale"] else ""
        yield f"training state: format version {extras['version']}, from {len(extras['ranks'])} rank(s){scale}"
    if match := re.fullmatch(numbered.NAME, place.name):
        yield f"step: {int(match[1])}"
    yield f"in all: {_total(entries)}"
    yield ""
    for key, value in entries.items():
        yield from _lines(key, value, "")


def _outline(place: StoragePath, weights_only: bool) -> Any:
    """The file's tree, whose tensors have a shape and a dtype, but no values."""
    kind, unread = single_file.format_of(place), []
    if kind == "safetensors":
        return _safetensors_outline(place)
    if kind == "zip" and weights_only:
        with place.open() as file, safe_values.allowed():
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        unread = [(type(name, (_Unread,), {}), name) for name in names]
    with torch.serialization.safe_globals(unread), torch.serialization.skip_data():  # type: ignore[arg-type]
        saved = single_file.read(place, weights_only, lazy=False)
    if kind == "pickle":
        _check_length(place, saved)
    return saved


def _check_length(place: StoragePath, saved: Any) -> None:
    """Raise if a file in torch's old format is truncated. That is five pickles, then each storage's length and data."""
    storages = {leaf.untyped_storage() for _, leaf in tree.leaves(saved) if is_tensor(leaf) and not leaf.is_sparse}
    with place.open() as file:
        for _ in range(5):
            list(pickletools.genops(file))
        if file.tell() + sum(8 + storage.nbytes() for storage in storages) > place.fs.size(place.path):
            raise damaged(place, "it is truncated")


def _safetensors_outline(place: StoragePath) -> dict[str, torch.Tensor]:
    dtype_of = single_file.safetensors_for(place).torch._getdtype  # its own readers take no URL
    length = int.from_bytes(place.read(0, 8), "little")
    try:
        header = json.loads(place.read(8, length))
        header.pop("__metadata__", None)
        size = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        tensors = {
            name: torch.empty(e["shape"], dtype=dtype_of(e["dtype"]), device="meta") for name, e in header.items()
        }
    except (ValueError, KeyError, TypeError):
        raise damaged(place, "its header is broken") from None
    if size != place.fs.size(place.path):
        raise damaged(place, f"it has {place.fs.size(place.path)} bytes, and its header says {size}")
    return tensors


def _lines(key: Any, value: Any, indent: str) -> Iterator[str]:
    start = f"{indent}{key if str(key).isprintable() else repr(key)}: "
    items = tree.children(value)
    if is_tensor(value):
        yield f"{start}{str(value.dtype).removeprefix('torch.')} {list(value.shape)}, {_size(_bytes(value))}"
    elif items and any(is_tensor(leaf) for _, leaf in tree.leaves(value)):
        yield start + _total(value)
        for inner in items:
            yield from _lines(*inner, indent + "  ")
    elif items and isinstance(value, Mapping):
        yield start.rstrip()
        for inner in items:
            yield from _lines(*inner, indent + "  ")
    else:
        short = reprlib.Repr()
        short.maxstring = short.maxother = 80
        short.maxdict = 16
        yield start + short.repr(value)


def _bytes(tensor: Any) -> int:
    return tensor.shape.numel() * tensor.dtype.itemsize


def _total(saved: Any) -> str:
    tensors = {id(leaf): leaf for _, leaf in tree.leaves(saved) if is_tensor(leaf)}.values()
    noun = "tensor" if len(tensors) == 1 else "tensors"
    return f"{len(tensors)} {noun}, {_size(sum(map(_bytes, tensors)))}"


def _size(size: int) -> str:
    """A number of bytes, as `1.5 MB`."""
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.{min(power, 1)}f} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"
