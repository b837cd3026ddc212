"""The report of `fabric inspect`: what a checkpoint holds, without reading its tensors or running its pickles."""

import contextlib
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from typing_extensions import override

from fabric._checkpoint.format import safe_values, single_file
from fabric._checkpoint.format.lazy_tensor import is_tensor, size_of
from fabric._checkpoint.format.version import KEY
from fabric._checkpoint.load import reading
from fabric._checkpoint.numbered import retention
from fabric._checkpoint.sharded import manifest
from fabric._core.process import progress_bar
from fabric._core.tensors import tree
from fabric._storage import pointers
from fabric._storage.paths import StoragePath, wrap_errors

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
        if folder and not manifest.holds_checkpoint(place) and (found := retention.listing(place)):
            yield f"{place} holds steps {', '.join(str(entry.step) for entry in reversed(found))}. The newest:"
            place = place / found[0].name
            folder = place.kind() == "directory"
        readable = pointers.readable(place)
        with progress_bar.showing():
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
    if match := re.fullmatch(retention.NAME, place.name):
        yield f"step: {int(match[1])}"
    yield f"in all: {_total(entries)}"
    yield ""
    for key, value in entries.items():
        yield from _lines(key, value, "")


def _outline(place: StoragePath, weights_only: bool) -> Any:
    """The file's tree, whose tensors have a shape and a dtype, but need not have values."""
    kind, unread = single_file.format_of(place), []
    if kind == "safetensors":
        return single_file.read(place, weights_only, lazy=True)
    if kind == "zip" and weights_only:
        with place.open() as file, safe_values.allowed():
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        unread = [(type(name, (_Unread,), {}), name) for name in names]
    # torch's old form has no directory, so only reading all of it shows whether it is truncated.
    without_data = torch.serialization.skip_data() if kind == "zip" else contextlib.nullcontext()
    with torch.serialization.safe_globals(unread), without_data:  # type: ignore[arg-type]
        return single_file.read(place, weights_only, lazy=False)


def _lines(key: Any, value: Any, indent: str) -> Iterator[str]:
    start = f"{indent}{key if str(key).isprintable() else repr(key)}: "
    items = tree.children(value)
    if is_tensor(value):
        yield f"{start}{str(value.dtype).removeprefix('torch.')} {list(value.shape)}, {_size(size_of(value))}"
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


def _total(saved: Any) -> str:
    tensors = {id(leaf): leaf for _, leaf in tree.leaves(saved) if is_tensor(leaf)}.values()
    noun = "tensor" if len(tensors) == 1 else "tensors"
    return f"{len(tensors)} {noun}, {_size(sum(map(size_of, tensors)))}"


def _size(size: int) -> str:
    """A number of bytes, as `1.5 MB`."""
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.{min(power, 1)}f} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"
