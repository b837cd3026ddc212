"""Consolidating a checkpoint into one file, in one process."""

from collections.abc import Mapping
from typing import Any

from fabric._checkpoint.format import safetensors_writer, single_file, single_file_writer
from fabric._checkpoint.format.lazy_tensor import is_tensor, read_tensor, size_of
from fabric._checkpoint.format.version import KEY
from fabric._checkpoint.load import reading
from fabric._core.process import progress_bar
from fabric._core.tensors import tree
from fabric._storage.paths import StoragePath, wrap_errors
from fabric.errors import CheckpointError, ConfigError


def consolidate(source: StoragePath, output: StoragePath, key: str | None, force: bool, weights_only: bool) -> None:
    """Write all of the checkpoint, or its entry `key`."""
    as_safetensors = output.name.endswith(".safetensors")
    with wrap_errors("saved", output):
        if output.kind() not in ((None, "file") if force else (None,)):
            fix = ", or pass --force to replace it" if output.kind() == "file" else ""
            raise ConfigError(f"{output} exists already. Give another --output{fix}.")
    with wrap_errors("read", source):
        reading.verify(source)
        saved = reading.read(
            source, lambda file: single_file.read(file, weights_only, lazy=True), weights_only=weights_only
        )
        saved = _select_entry(source, saved, key, as_safetensors)
    if as_safetensors:
        _write_safetensors(output, saved)
        return
    with wrap_errors("read", source):
        tensors = {id(leaf): leaf for _, leaf in tree.leaves(saved) if is_tensor(leaf)}
        keys = progress_bar.track("Consolidating", tensors, lambda key: size_of(tensors[key]))
        read = {key: read_tensor(tensors[key], copy_mapped=True) for key in keys}
        saved = tree.map_leaves(lambda _, leaf: read[id(leaf)] if is_tensor(leaf) else leaf, saved)
    with wrap_errors("saved", output):
        single_file_writer.write(output, saved)


def _write_safetensors(output: StoragePath, weights: Mapping[str, Any]) -> None:
    """Read and write one tensor at a time. The format knows no ties, so a tied weight is stored under each name."""
    outline = safetensors_writer.in_file_order(safetensors_writer.outline_of(weights))
    names = progress_bar.track("Consolidating", outline, lambda name: outline[name].nbytes)
    values = (read_tensor(weights[name], copy_mapped=False) for name in names)
    with wrap_errors("saved", output), output.replace() as writer:
        safetensors_writer.write(output, writer, outline, values, {})
        next(values, None)  # which ends the progress bar


def _is_weights(value: Any) -> bool:
    named = isinstance(value, Mapping) and all(isinstance(name, str) for name in value)
    return named and bool(value) and all(map(is_tensor, value.values()))


def _select_entry(source: StoragePath, saved: Any, key: str | None, as_safetensors: bool) -> Any:
    entries = {name: value for name, value in saved.items() if name != KEY} if isinstance(saved, Mapping) else {}
    if key is not None and key not in entries:
        raise ConfigError(f"{source} has no entry {key!r}. Give --key one of {list(entries)[:20]}.")
    chosen = saved if key is None else entries[key]
    if not as_safetensors or _is_weights(chosen):
        return chosen
    models = [name for name, value in entries.items() if _is_weights(value)]
    if key is None and len(models) == 1:
        return entries[models[0]]
    fix = f"Give --key one of {models}" if models else f"No entry of {source} is one, so give another --output"
    raise CheckpointError(f"A safetensors file holds one flat dict of tensors, such as a model's. {fix}.")
