"""`save_pretrained` across ranks: all gather one tensor at a time, and rank 0 appends it to a file.

Every rank works out the same list of files and tensors from shapes alone (`export_formats`, `export_adapters`), and
whatever can be refused is refused then. No rank ever holds more than one gathered tensor. If rank 0 cannot write, it
still takes part in the file's remaining all-gathers, so that the error reaches the other ranks.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint import export_adapters, safetensors_writer
from fabric._checkpoint.export_folder import ExportFolder, split_into_files
from fabric._checkpoint.export_formats import Export, model_export
from fabric._checkpoint.gathering import gather_tensor
from fabric._checkpoint.storage import StoragePath
from fabric._comm.communicator import Communicator
from fabric._core import shards
from fabric._core.log import logger
from fabric._core.torch_private import inner_tensors, uncompiled
from fabric._step.module import FabricModule, original
from fabric.errors import CheckpointError, ConfigError, UsageError

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TRAINED_BASE = "trained_base_weights"
_SAME_EXPORT = "Every rank must export the same model, with the same arguments."


def check_dtype(dtype: Any) -> None:
    """Raise unless weights can be converted to this."""
    if dtype is not None and dtype not in _DTYPES:
        raise ConfigError(f"dtype={dtype!r} is not valid. Give None, or one of {', '.join(map(str, _DTYPES))}.")


class Exporter:
    """One call of `save_pretrained`. All ranks call `run`."""

    def __init__(self, comm: Communicator, dtype: torch.dtype | None, max_bytes: int) -> None:
        self._comm, self._dtype, self._max_bytes = comm, dtype, max_bytes

    def run(
        self, place: StoragePath, model: nn.Module, weights: dict[str, Any], optimizers: Collection[Optimizer]
    ) -> None:
        """Export a model, whose state dict is `weights`. `optimizers` are those that may have trained it."""
        module, exports = original(model), self._exports(model, weights)
        lost: list[str] = []
        if export_adapters.has_adapters(module):
            lost = self._comm.broadcast(export_adapters.trained_base_weights(module, weights, exports, optimizers))
        if lost:
            exports.append(Export("model", {name: weights[name] for name in lost}, {}, _TRAINED_BASE))
        self._write(place, exports)
        if lost:
            raise UsageError(
                f"The adapter in {place} lacks {len(lost)} trained parameter(s) of the base model, such as "
                f"{lost[0]!r}, so by itself it is not the trained model. They are in {place / _TRAINED_BASE}: load "
                "that into the peft model too, with fabric.load_raw(..., strict=False). In future, list their modules "
                "in the adapter's modules_to_save, or export model.merge_and_unload()."
            )
        for export in exports:
            if export.remark and self._comm.rank == 0:
                logger.info(export.remark)

    def _write(self, place: StoragePath, exports: list[Export]) -> None:
        comm = self._comm
        layouts = comm.run_or_raise_all(lambda: [self._files(export) for export in exports])
        gathers = [
            f"gathers {name!r} of shape {list(tensor.shape)} for {file}"
            for export, files in zip(exports, layouts, strict=True)
            for file, outline in files.items()
            for name, tensor in outline.items()
            if shards.is_sharded(export.tensors[name])
        ]
        counts = [f"writes {len(files)} file(s) of weights" for files in layouts]
        comm.checked_all_gather(gathers + counts, describe=lambda: gathers + counts, advice=_SAME_EXPORT)

        folders = [ExportFolder(place / one.subfolder if one.subfolder else place, one.stem) for one in exports]
        try:
            for export, files, folder in zip(exports, layouts, folders, strict=True):
                self._on_rank_zero(partial(folder.begin, export.configuration))
                for file, outline in files.items():
                    comm.run_or_raise_all(partial(self._gather_into_file, folder, file, outline, export.tensors))
                self._on_rank_zero(partial(folder.write_index, files))
            for export, folder in zip(exports, folders, strict=True):
                self._on_rank_zero(partial(folder.commit, export.loader_applies_adapter))
        except BaseException:
            if comm.rank == 0:
                for folder in reversed(folders):
                    folder.discard()
            raise

    def _on_rank_zero(self, work: Callable[[], None]) -> None:
        self._comm.run_or_raise_all(work if self._comm.rank == 0 else lambda: None)

    def _exports(self, model: nn.Module, weights: dict[str, Any]) -> list[Export]:
        module, wrapper = original(model), uncompiled(model)
        if not export_adapters.has_adapters(module):
            return [self._comm.run_or_raise_all(lambda: model_export(module, weights, self._dtype))]
        weights = export_adapters.with_adapters_gathered(module, weights)
        choose: Callable[[], list[Export]] = partial(export_adapters.adapter_exports, module, weights)
        if export_adapters.computes_prompts(module) and isinstance(wrapper, FabricModule):
            choose = wrapper._fabric_grad_sync.wrap_method(choose, "save_pretrained")
        with torch.no_grad():
            return self._comm.run_or_raise_all(choose)

    def _files(self, export: Export) -> dict[str, dict[str, Tensor]]:
        """For each file of weights, a meta tensor for each that it will hold."""
        outline = {}
        for name, tensor in export.tensors.items():
            _check_storable(name, tensor)
            dtype = self._dtype if self._dtype and tensor.dtype in _DTYPES else tensor.dtype
            outline[name] = torch.empty(tensor.shape, dtype=dtype, device="meta")
        files = split_into_files(outline, export.stem, self._max_bytes)
        return {file: safetensors_writer.in_file_order(part) for file, part in files.items()}

    def _gather_into_file(
        self, folder: ExportFolder, file: str, outline: Mapping[str, Tensor], tensors: Mapping[str, Tensor]
    ) -> None:
        is_rank_zero = self._comm.rank == 0
        values = (gather_tensor(tensors[name], is_rank_zero) for name in outline)
        try:
            if is_rank_zero:
                _write_file(folder, file, outline, values)
        except Exception:
            _drain(values)
            raise
        _drain(values)


def _write_file(folder: ExportFolder, file: str, outline: Mapping[str, Tensor], values: Iterator[Tensor]) -> None:
    with folder.create(file) as writer:
        safetensors_writer.write_header(writer, outline)
        for name, entry in outline.items():
            safetensors_writer.write_values(writer, _converted(name, next(values), entry.dtype))


def _drain(values: Iterator[Tensor]) -> None:
    """Take part in the all-gathers that are left, and keep nothing."""
    while next(values, None) is not None:
        pass


def _converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    converted = tensor.to(dtype)
    if dtype == torch.float16 != tensor.dtype and converted.isinf().sum() > tensor.isinf().sum():
        raise CheckpointError(f"{name!r} has values that are too large for float16. Export it as torch.bfloat16.")
    return converted


def _check_storable(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        what = f"a {type(value).__name__}"
    elif value.layout != torch.strided:
        what = "a sparse tensor"
    elif nn.parameter.is_lazy(value):
        what = "a lazy parameter with no values yet"
    elif inner_tensors(local := shards.to_local(value))[0] is not local:
        what = f"a {type(local).__name__}"
    elif value.dtype not in safetensors_writer.DTYPE_NAMES:
        what = f"a tensor of {value.dtype}"
    else:
        return
    raise UsageError(f"{name!r} is {what}, which a safetensors file cannot hold. Use fabric.save() for this model.")
