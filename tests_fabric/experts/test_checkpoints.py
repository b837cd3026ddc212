"""A mixture of experts resumes on any mesh, and is exported under its published names."""

import pytest
import torch
from safetensors.torch import load_file

from tests_fabric.experts.models import deepseek, expert_job, gpt_oss, mixtral, qwen, with_lora
from tests_fabric.helpers.gpt import second_step
from tests_fabric.helpers.harness import JOBS, assert_close, assert_same
from tests_fabric.helpers.hugging_face import Auto, logits, peft, transformers


class OwnAdamW(torch.optim.AdamW):
    """The state of an optimizer that is not torch's is loaded by what the checkpoint says of its layout."""


def _second_step(fabric, path, saves):
    model = mixtral(2, intermediate_size=32)
    return second_step(fabric, model, OwnAdamW(model.parameters(), eps=1e-3), path, saves)


@pytest.mark.slow
def test_a_checkpoint_resumes_on_other_meshes(tmp_path):
    expected = expert_job("shard=4,expert=2").run(_second_step, tmp_path, saves=True)[0]
    assert_same(expert_job("shard=4,expert=2").run(_second_step, tmp_path, saves=False)[0], expected)
    for job in expert_job("tensor=2"), JOBS["single"]:
        assert_close(job.run(_second_step, tmp_path, saves=False)[0], expected)


def test_fsdp_resumes_where_it_divides_another_dimension(tmp_path):
    expected = JOBS["fsdp2"].run(_second_step, tmp_path, saves=True)[0]
    for job in JOBS["fsdp3"], expert_job("shard=2,expert=2"):
        assert_close(job.run(_second_step, tmp_path, saves=False)[0], expected)


def _load_and_export(fabric, folders):
    for folder in folders:
        with fabric.init_module(empty_init=True):
            model = Auto.from_config(transformers.AutoConfig.from_pretrained(folder / "published"))
        fabric.load_raw(folder / "published", model)
        fabric.save_pretrained(folder / "exported", fabric.setup(model))


@pytest.mark.parametrize("mesh", ["shard=2,expert=2", pytest.param("shard=2,tensor=2", marks=pytest.mark.slow)])
def test_an_export_has_the_published_tensors(tmp_path, mesh):
    folders = [tmp_path / str(number) for number in range(4)]
    for folder, build in zip(folders, (mixtral, qwen, gpt_oss, deepseek), strict=True):
        build(2).save_pretrained(folder / "published")
    expert_job(mesh).run(_load_and_export, folders)
    for folder in folders:
        assert_same(*(load_file(folder / name / "model.safetensors") for name in ("exported", "published")))
    assert "model.layers.0.block_sparse_moe.experts.1.w3.weight" in load_file(folders[0] / "exported/model.safetensors")


def _export_adapter(fabric, folder):
    fabric.save_pretrained(folder, fabric.setup(with_lora(qwen())))


@pytest.mark.slow
def test_peft_loads_an_exported_adapter_on_the_experts(tmp_path):
    expert_job("shard=2,expert=2").run(_export_adapter, tmp_path)
    assert_close(logits(peft.PeftModel.from_pretrained(qwen(), tmp_path)), logits(with_lora(qwen())))
