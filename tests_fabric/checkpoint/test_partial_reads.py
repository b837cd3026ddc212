"""A rank reads only its own part of a tensor, however that is sharded, and however the file stores it."""

import io
import itertools
import os
import zlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from fabric._checkpoint.format import verifying
from fabric._checkpoint.sharded import saved_shards
from fabric._checkpoint.sharded.shard_index import ShardLocation
from fabric._huggingface.lazy_conversions import Rearranged
from fabric._storage.paths import StoragePath
from fabric.strategies import FSDPStrategy
from tests_fabric.helpers.harness import Job, assert_same, weights


def regions(shape):
    """Each dimension whole, or without its ends."""
    return itertools.product(*([slice(0, size), slice(1, size - 1)] for size in shape))


def as_only_shard(tensor, folder):
    torch.save(tensor, data := io.BytesIO())
    (folder / "rank").write_bytes(b"before" + data.getvalue())
    location = ShardLocation(((0,) * tensor.dim(), tuple(tensor.shape)), "rank", 6, data.tell())
    return saved_shards.lazy_tensor(StoragePath.of(folder), tensor.shape, tensor.dtype, [location])


CUBE = torch.arange(4.0 * 5 * 40).view(4, 5, 40)


@pytest.mark.parametrize(
    ("tensor", "is_read_directly"),
    [
        (CUBE, True),
        (CUBE.bfloat16(), True),
        (torch.tensor(3.0), True),
        (CUBE.transpose(0, 2), False),
        (CUBE[1:], False),
        (CUBE.to(torch.complex64).conj(), False),
        (CUBE > 100, False),
    ],
)
def test_every_region_of_a_saved_shard(tensor, is_read_directly, tmp_path):
    lazy = as_only_shard(tensor, tmp_path)
    with mock.patch.object(torch, "load", wraps=torch.load) as load:
        for index in regions(tensor.shape):
            assert_same(lazy[index], tensor[index])
            lazy.read_into(wider := torch.empty(tensor[index].shape, dtype=torch.complex128), index)
            assert_same(wider, tensor[index].to(torch.complex128))
    assert load.called != is_read_directly


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize(
    "convert",
    [
        lambda first, second, dim: [torch.stack([first, second, first], dim=dim)],
        lambda first, second, dim: [torch.cat([first, second], dim=dim)],
        lambda first, _, dim: torch.chunk(first, 2, dim=dim),
        lambda first, _, dim: [torch.transpose(first, dim0=dim, dim1=1).contiguous()],
    ],
)
def test_lazy_conversions_equal_torchs(convert, dim):
    first, second = CUBE, -CUBE.double()
    results = convert(Rearranged.of(first), Rearranged.of(second), dim)
    for lazy, expected in zip(results, convert(first, second, dim), strict=True):
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        for index in regions(expected.shape):
            assert_same(lazy[index], expected[index])


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_parts_that_do_not_fit_together_are_refused(join):
    with pytest.raises(ValueError, match=r"\[4, 5, 40\] and \[4, 4, 40\]"):
        join([Rearranged.of(CUBE), Rearranged.of(CUBE[:, 1:])])


@pytest.mark.parametrize("size", [0, 1, 1000, 1001, 7777])
def test_a_checksum_that_threads_compute_in_parts_is_zlibs(size, tmp_path):
    (tmp_path / "file").write_bytes(data := os.urandom(8000))
    with mock.patch.multiple(verifying, _PART=1000, _BLOCK=300):
        assert verifying.checksum(StoragePath.of(tmp_path / "file"), size) == zlib.crc32(data[:size])


# Mixtures of experts


def _expert_configs():
    import transformers as hf

    sizes = {"vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 1, "num_experts_per_tok": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    deepseek = {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "kv_lora_rank": 8, "q_lora_rank": 8}
    deepseek |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
    return {
        "mixtral": hf.MixtralConfig(**sizes, head_dim=4, intermediate_size=128, num_local_experts=12),
        "qwen3": hf.Qwen3MoeConfig(**sizes, head_dim=4, moe_intermediate_size=128, num_experts=12),
        "deepseek": hf.DeepseekV3Config(**sizes, **deepseek, moe_intermediate_size=128, n_routed_experts=12),
        "gpt-oss": hf.GptOssConfig(**sizes, head_dim=4, intermediate_size=128, num_local_experts=12),
    }


def _bytes_read():
    with open("/proc/thread-self/io") as file:
        return int(file.readline().split()[1])


def _load_experts(fabric, root):
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    line, square = init_device_mesh(fabric.device.type, (4,)), init_device_mesh(fabric.device.type, (2, 2))
    for name, config in _expert_configs().items():
        expected = AutoModelForCausalLM.from_pretrained(root / name).state_dict()
        published = load_file(root / name / "model.safetensors")
        for dims in [(0,), (0,), (1,), (2,), (0, 1), (0, 2), (1, 2)]:  # the first also reads the files of imports
            model = AutoModelForCausalLM.from_config(config)
            for layer in model.modules():
                for key, value in list(layer.named_parameters(recurse=False)):
                    mesh, cut = (line if len(dims) == 1 else square, dims) if value.dim() == 3 else (line, (0,))
                    setattr(layer, key, nn.Parameter(distribute_tensor(value.detach(), mesh, list(map(Shard, cut)))))
            before = _bytes_read()
            fabric.load_raw(root / name, model)
            yield name, dims, (_bytes_read() - before) / (root / name / "model.safetensors").stat().st_size
            assert_same(weights(model), expected)
        fabric.save_pretrained(root / f"{name}-export", model)
        assert_same(load_file(root / f"{name}-export" / "model.safetensors"), published)


def _shares_read(fabric, root):
    return {(name, dims): share for name, dims, share in _load_experts(fabric, root)}


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/thread-self/io"), reason="reads Linux's account of reads")
def test_a_rank_reads_only_its_part_of_the_experts_and_the_export_has_the_published_tensors(tmp_path):
    transformers = pytest.importorskip("transformers")
    for name, config in _expert_configs().items():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / name)
    for shares in Job(FSDPStrategy, 4).run(_shares_read, tmp_path):
        assert all(0.9 / 4 < share < 1.1 / 4 for share in shares.values()), shares
