"""`save_pretrained` across ranks: all gather one tensor at a time, and rank 0 appends it to a file.

Every rank works out the same list of files and tensors from shapes alone (`export_formats`, `export_adapters`), and
whatever can be refused is refused then. If rank 0 cannot write, it still takes part in the file's remaining
all-gathers, so that the error reaches the other ranks. A model that is refused is first saved as a checkpoint.
"""

import contextlib
import math
import re
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fabric._checkpoint.checkpointer import REFUSED, Checkpointer, check_module, refused
from fabric._checkpoint.format.lazy_tensor import size_of
from fabric._checkpoint.full_state_dict import gather_copies
from fabric._checkpoint.rank_zero import on_rank_zero
from fabric._checkpoint.save.gathering import gather_tensor
from fabric._core.config.optional import too_old_library
from fabric._core.process import progress_bar
from fabric._core.process.log import logger
from fabric._core.tensors import shards
from fabric._huggingface import export_adapters, export_formats
from fabric._huggingface.export_folder import ExportFolder, split_into_files
from fabric._huggingface.export_formats import Export
from fabric._step.module import original
from fabric._storage.paths import StoragePath, wrap_errors
from fabric.errors import CheckpointError, CheckpointIOError, ConfigError, MismatchError, UsageError

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_UNITS = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS |= {"KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}
_SAME_EXPORT = "Every rank must export the same model, with the same arguments."

_Files = dict[str, dict[str, Tensor]]
"""For each file of weights, a meta tensor for each entry that it will hold."""


def save_pretrained(
    checkpointer: Checkpointer, path: Any, model: nn.Module, dtype: torch.dtype | None, max_shard_size: Any
) -> None:
    """See `Fabric.save_pretrained`."""
    check_module("save_pretrained(folder, model)", model)
    if advice := too_old_library(model):
        raise ConfigError(f"{advice}. Until then, fabric.save() can keep the model.")
    if dtype is not None and dtype not in _DTYPES:
        raise ConfigError(f"dtype={dtype!r} is not valid. Give None, or one of {', '.join(map(str, _DTYPES))}.")
    exporter = _Exporter(checkpointer, dtype, _parse_size(max_shard_size))
    with checkpointer.comm.long_call("save_pretrained"), checkpointer.path_to_write(path) as place:
        weights, disagreement = checkpointer.weights(model)
        with wrap_errors("saved", place):
            on_rank_zero(checkpointer.comm, partial(_check_is_folder, place))
        try:
            with wrap_errors("saved", place), progress_bar.showing(checkpointer.comm.rank):
                exporter.run(place / REFUSED if disagreement else place, original(model), weights)
        except (UsageError, CheckpointError) as error:
            if isinstance(error, CheckpointIOError):
                raise
            with wrap_errors("saved", kept := refused(place)):
                checkpointer.finish_background()
                checkpointer.save_at(kept, {"model": model}, filter=None, blocking=True)
            error.args = (f'{error}\nThe weights are kept in {kept}, for fabric.load(path, {{"model": model}}).',)
            raise
        if disagreement:
            raise MismatchError(f"{disagreement}\nThe export, with the lowest rank's values, is in {place / REFUSED}.")


def _parse_size(size: Any) -> int:
    count = size if type(size) is int else 0
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([A-Z]+)\s*", size.upper()) if isinstance(size, str) else None
    if match and match[2] in _UNITS:
        count = int(float(match[1]) * _UNITS[match[2]])
    if count < 1:
        raise ConfigError(f"max_shard_size={size!r} is not valid. Give a number of bytes, or a size such as '5GB'.")
    return count


def _check_is_folder(place: StoragePath) -> None:
    if place.kind() not in (None, "directory"):
        raise CheckpointError(f"{place} is a file, but save_pretrained writes a folder. Give another path.")


class _Exporter:
    """One call of `save_pretrained`. All ranks call `run`."""

    def __init__(self, checkpointer: Checkpointer, dtype: torch.dtype | None, max_bytes: int) -> None:
        self._checkpointer, self._comm = checkpointer, checkpointer.comm
        self._dtype, self._max_bytes = dtype, max_bytes
        self._is_rank_zero = self._comm.rank == 0

    def run(self, place: StoragePath, module: nn.Module, weights: dict[str, Any]) -> None:
        """Export a model, whose state dict is `weights`."""
        comm = self._comm
        if export_adapters.has_adapters(module):
            optimizers = self._checkpointer.set_up_optimizers()
            trained = comm.broadcast(export_adapters.trained_in_base(module, weights, optimizers))
            weights = export_adapters.with_adapters_gathered(module, weights)
            exports = comm.run_or_raise_all(lambda: export_adapters.adapter_exports(module, weights, trained))
        else:
            export_formats.check_scales_are_kept(module, self._dtype)
            if export_formats.has_own_format(module):
                full_weights = gather_copies(weights, self._is_rank_zero)
                on_rank_zero(comm, lambda: self._write_own_format(place, module, full_weights))
                return
            if export_formats.is_library_model(module):
                exports = [comm.run_or_raise_all(lambda: export_formats.library_export(module, weights, self._dtype))]
            else:
                exports = [comm.run_or_raise_all(lambda: export_formats.plain_export(module, weights, place))]
        self._check_ranks_agree(exports)
        self._write(place, exports, comm.run_or_raise_all)
        if exports[0].remark and self._is_rank_zero:
            logger.info(exports[0].remark)

    def _write_own_format(self, place: StoragePath, module: nn.Module, weights: dict[str, Any]) -> None:
        """On rank 0 alone, which has all weights."""
        for name, value in weights.items():  # before the library sees them, so that its configuration has their dtype
            if isinstance(value, Tensor):
                weights[name] = _cast(name, value, self._dtype_of(value))
        with wrap_errors("saved", place), tempfile.TemporaryDirectory() as folder:
            self._write(place, export_formats.own_format_exports(module, weights, Path(folder)), lambda work: work())

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self._dtype if self._dtype and tensor.dtype in _DTYPES else tensor.dtype

    def _files(self, export: Export) -> _Files:
        if not export.outline and not export.has_index:  # a subfolder that holds only settings
            return {}
        outline = {name: entry.to(self._dtype_of(entry)) for name, entry in export.outline.items()}
        return split_into_files(outline, export.stem, self._max_bytes if export.has_index else math.inf)

    def _check_ranks_agree(self, exports: list[Export]) -> None:
        steps = []
        for export in exports:
            for file, outline in self._files(export).items():
                steps.append(f"writes {file}")
                for source in dict.fromkeys(export.sources[name] for name in outline):
                    sharded = {name: tensor for name, tensor in source.tensors.items() if shards.is_sharded(tensor)}
                    steps += [f"gathers {name!r} of shape {list(tensor.shape)}" for name, tensor in sharded.items()]
        self._comm.checked_all_gather(steps, describe=lambda: steps, advice=_SAME_EXPORT)

    def _write(self, place: StoragePath, exports: list[Export], run: Callable[[Callable[[], None]], Any]) -> None:
        """Write all files, and then commit them. `run` takes one step, and raises if it has failed on any rank."""

        def run_on_rank_zero(work: Callable[..., None], *arguments: Any) -> None:
            run(lambda: work(*arguments) if self._is_rank_zero else None)

        folders = [ExportFolder(place / one.subfolder if one.subfolder else place, one.stem) for one in exports]
        try:
            for export, folder in zip(exports, folders, strict=True):
                files = self._files(export)
                run_on_rank_zero(folder.begin, export.configuration)
                for file, outline in progress_bar.track("Exporting", files.items(), lambda item: _bytes(item[1])):
                    run(partial(self._gather_into_file, folder, file, outline, export))
                if export.has_index:
                    run_on_rank_zero(folder.write_index, files)
            for export, folder in zip(exports, folders, strict=True):
                run_on_rank_zero(folder.commit, export.loader_applies_adapter)
        except BaseException:
            if self._is_rank_zero:
                for folder in reversed(folders):
                    folder.discard()
            raise

    def _gather_into_file(self, folder: ExportFolder, file: str, outline: Mapping[str, Tensor], export: Export) -> None:
        groups = [(source, list(names)) for source, names in groupby(outline, export.sources.__getitem__)]
        gathers = (
            {name: gather_tensor(tensor, self._is_rank_zero) for name, tensor in source.tensors.items()}
            for source, _ in groups
        )

        def values() -> Generator[Tensor, None, None]:
            for source, names in progress_bar.track("Exporting", groups, lambda group: _bytes(group[0].tensors)):
                results = source.convert(next(gathers))
                for name in names:
                    yield _cast(name, results.pop(name), outline[name].dtype)

        try:
            if self._is_rank_zero:
                with contextlib.closing(values()) as tensors:  # which ends its part of the progress bar
                    folder.write_weights(file, outline, tensors, export.metadata)
        except Exception:
            _drain(gathers)
            raise
        _drain(gathers)


def _bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(map(size_of, tensors.values()))


def _drain(gathers: Iterator[Any]) -> None:
    """Take part in the all-gathers that are left, and keep nothing."""
    while next(gathers, None) is not None:
        pass


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    converted = tensor.to(dtype)
    if dtype == torch.float16 != tensor.dtype and converted.isinf().sum() > tensor.isinf().sum():
        raise CheckpointError(f"{name!r} has values that are too large for float16. Export it as torch.bfloat16.")
    return converted
