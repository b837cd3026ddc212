"""The time that FSDP ranks take to load and export a pretrained model: `python -m benchmarks.finetune`.

With `--memory`, their peak memory when four of them fine-tune a Llama of 1.1 GB. Models are written as files of 100 MB.
A rank's peak is the most that its process has had resident since it started, which includes the pages of mapped files.
That needs Linux.
"""

import gc
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from benchmarks.timing import OURS, RAW, Row, interleave, on_ranks
from fabric import Fabric
from fabric.strategies import FSDPStrategy

RANKS, FILE_BYTES = 4, 100 * 10**6
SIZES = {"vocab_size": 8192, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16}
SIZES |= {"num_attention_heads": 8}
EXPERT_SIZES = {"vocab_size": 1024, "hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 64}
EXPERT_SIZES |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4}


def _auto() -> Any:
    """transformers is imported on first use, or the ranks of every other benchmark would import it too."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM


def _from_config(folder: Path) -> Any:
    from transformers import AutoConfig

    return _auto().from_config(AutoConfig.from_pretrained(folder))


def _write_pretrained(folder: Path, config: Any) -> int:
    """Returns the bytes of its weights."""
    model = _auto().from_config(config)
    model.save_pretrained(folder, max_shard_size=FILE_BYTES)
    return sum(parameter.nbytes for parameter in model.parameters())


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _loss(model: nn.Module) -> torch.Tensor:
    tokens = torch.arange(32)[None]
    return model(tokens, labels=tokens, use_cache=False).loss


def _empty(fabric: Fabric, folder: Path) -> nn.Module:
    with fabric.init_module(empty_init=True):
        return _from_config(folder)


def _shard_by_hand(fabric: Fabric, model: Any) -> None:
    from torch.distributed.fsdp import fully_shard

    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=fabric.strategy.device_mesh)


def peaks_by_hand(fabric: Fabric, folder: Path) -> list[int]:
    """Each rank's peak in one step of FSDP2 that loads and saves nothing. Only the process group is fabric's."""
    with torch.device("meta"):
        model = _from_config(folder)
    _shard_by_hand(fabric, model)
    model.to_empty(device="cpu")
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.fill_(0.01)
    optimizer = torch.optim.AdamW(model.parameters())
    _loss(model).backward()
    optimizer.step()
    return fabric.gather([_peak()])


def peaks(fabric: Fabric, folder: Path, out: Path) -> list[dict[str, int]]:
    """Each rank's peak from its start to the end of each stage."""
    model = fabric.setup(_empty(fabric, folder))
    fabric.load_raw(folder, model)
    found = {"loading": _peak()}
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    fabric.backward(_loss(model))
    optimizer.step()
    found["a step"] = _peak()
    fabric.checkpoint(out / "checkpoints", {"model": model, "optimizer": optimizer}, step=1)
    found["a checkpoint"] = _peak()
    fabric.save_pretrained(out / "export", model, max_shard_size=FILE_BYTES)
    found["`save_pretrained`"] = _peak()
    return fabric.gather([found])


def timed_rows(fabric: Fabric, dense: Path, experts: Path, out: Path) -> list[Row]:
    """The time of each way to load and to export, until the slowest rank has finished."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    def load_and_shard_by_hand(folder: Path) -> None:
        _shard_by_hand(fabric, _auto().from_pretrained(folder))

    def load_then_set_up(folder: Path) -> nn.Module:
        empty = _empty(fabric, folder)
        fabric.load_raw(folder, empty)
        return fabric.setup(empty)

    def set_up_then_load(folder: Path) -> None:
        fabric.load_raw(folder, fabric.setup(_empty(fabric, folder)))

    def export_by_hand(folder: Path, model: Any) -> None:
        weights = get_model_state_dict(model.module, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if fabric.is_global_zero:
            model.module.save_pretrained(folder, state_dict=weights)
            for file in folder.iterdir():
                with file.open("rb") as written:
                    os.fsync(written.fileno())

    def on_all_ranks(work: Callable[[], Any]) -> None:
        work()
        fabric.barrier()

    def compare(calls: dict[str, Callable[[], Any]], rounds: int) -> tuple[float, dict[str, float]]:
        contenders = {name: partial(on_all_ranks, call) for name, call in calls.items()}
        # A sharded model has reference cycles, and the last turn's must not be freed in the time of the next.
        return interleave(contenders, rounds, between=partial(on_all_ranks, gc.collect))

    found = []
    ways = {"build empty, load and shard": load_then_set_up, "build empty, shard and load": set_up_then_load}
    for what, folder in (("a Llama of 324 MiB", dense), ("a Qwen3-MoE of 256 experts", experts)):
        calls = {name: partial(way, folder) for name, way in ({RAW: load_and_shard_by_hand} | ways).items()}
        seconds, ratios = compare(calls, rounds=5)
        found += [Row(f"{way} {what}", "from_pretrained and fully_shard", seconds, {OURS: ratios[way]}) for way in ways]
    model = load_then_set_up(dense)
    exports = {
        RAW: partial(export_by_hand, out / "by hand", model),
        OURS: partial(fabric.save_pretrained, out / "ours", model),
    }
    baseline = "torch's full state dict, save_pretrained and fsync"
    return [*found, Row("save_pretrained of the Llama", baseline, *compare(exports, rounds=3))]


def rows() -> list[Row]:
    """The times, on two ranks. The peers do not offer FSDP on the CPU."""
    from transformers import LlamaConfig, Qwen3MoeConfig

    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, HF_HUB_DISABLE_PROGRESS_BARS="1"):
        dense, experts = Path(name, "dense"), Path(name, "experts")
        _write_pretrained(dense, LlamaConfig(**SIZES | {"num_hidden_layers": 4, "vocab_size": 8704}))
        _write_pretrained(experts, Qwen3MoeConfig(**EXPERT_SIZES))
        return on_ranks(2, timed_rows, dense, experts, Path(name), strategy=FSDPStrategy)


def _memory_rows(folder: Path, out: Path) -> list[tuple[str, str]]:
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=str(2**20)):
        by_hand = max(on_ranks(RANKS, peaks_by_hand, folder, strategy=FSDPStrategy))
        first, *others = on_ranks(RANKS, peaks, folder, out, strategy=FSDPStrategy)
    rows = [("peak memory of a rank in a step of FSDP2 built by hand", f"{by_hand / 2**20:.0f} MiB")]
    for stage, peak in first.items():
        shares = f"rank 0 {peak / by_hand:.2f}, others {max(other[stage] for other in others) / by_hand:.2f}"
        rows.append((f"peak from the start through {stage}, over that", shares))
    return rows


def measure() -> list[tuple[str, str]]:
    """A label and a figure for each row of memory."""
    from transformers import LlamaConfig

    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, HF_HUB_DISABLE_PROGRESS_BARS="1"):
        folder = Path(name) / "pretrained"
        size = _write_pretrained(folder, LlamaConfig(**SIZES))
        model = ("the model", f"{size / 10**9:.2f} GB in {len(list(folder.glob('*.safetensors')))} files")
        return [model, *_memory_rows(folder, Path(name))]


if __name__ == "__main__":
    print(*(measure() if "--memory" in sys.argv else rows()), sep="\n")
