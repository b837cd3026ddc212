"""The same loop gives the same answer on any mesh."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from fabric import Fabric
from fabric._core.config.settings import Config
from fabric.errors import ConfigError
from fabric.strategies import MeshStrategy
from tests_fabric.helpers.gpt import (
    GPTBlock,
    gpt,
    llama,
    mesh_job,
    second_step,
    trained,
    trained_plainly,
)
from tests_fabric.helpers.harness import JOBS, assert_close, assert_same, on_ranks

AXES = ["replicate=2", "shard=3", "tensor=2", "tensor=3", "context=2", "context=3"]
PAIRS = ["replicate=2,shard=2", "replicate=2,tensor=2", "replicate=2,context=2"]
PAIRS += ["shard=2,tensor=2", "shard=2,context=2", "context=2,tensor=2"]
MESHES = [*AXES, *PAIRS, pytest.param("shard=2,context=2,tensor=2", id="eight_ranks")]


def _train_each(fabric, models):
    return [trained(fabric, model) for model in models]


def assert_as_one_process(job, *builders):
    expected = [trained_plainly(build()) for build in builders]
    for result in job.run(_train_each, [build() for build in builders]):
        assert_close(result, expected, 2e-5)


@pytest.mark.parametrize("mesh", MESHES)
def test_a_gpt_and_a_llama_train_as_in_one_process(mesh):
    assert_as_one_process(mesh_job(mesh), gpt, llama)


def test_without_transformers_and_with_the_options_of_fsdp():
    options = {"activation_checkpointing_policy": {GPTBlock}, "cpu_offload": True, "sharding_strategy": "SHARD_GRAD_OP"}
    assert_as_one_process(mesh_job("context=2,tensor=2", **options), gpt)


def _axes(fabric):
    mesh = fabric.strategy.device_mesh
    loader = fabric.setup_dataloader(DataLoader(range(9), batch_size=2, shuffle=True), exact=True)
    own = torch.cat(list(loader))
    assert sorted(fabric.gather(own, group=fabric.data_group).tolist()) == list(range(9))
    assert len(fabric.gather(own)) == 9 * mesh["context"].size()
    assert dist.get_rank(fabric.data_group) == fabric.data_rank
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))
    return sizes, fabric.data_rank, own.tolist(), fabric.strategy.describe()


@pytest.mark.parametrize(("mesh", "data_ranks"), [("context=2", [0, 0, 1, 1]), ("context=2,tensor=-1", [0] * 4)])
def test_loaders_and_gather_follow_the_axes(mesh, data_ranks):
    sizes, found, samples, lines = zip(*mesh_job(mesh, ranks=4).run(_axes), strict=True)
    shard = len(set(data_ranks))
    assert sizes[0] == {"replicate": 1, "shard": shard, "context": 2, "tensor": 2 // shard}
    assert f"mesh replicate=1,shard={shard},context=2,tensor={2 // shard} over" in lines[0]
    assert list(found) == data_ranks and samples[0] == samples[1]


@on_ranks(["single", "ddp2", "slowmo2", "fsdp2", "tp2"])
def test_every_strategy_has_a_data_group_and_splits_no_sequence(fabric):
    assert fabric.gather([fabric.data_rank], group=fabric.data_group) == list(range(fabric.data_world_size))
    data, state = {"tokens": torch.ones(3), "other": torch.ones(2, 5)}, torch.get_rng_state()
    with fabric.context_parallel(data) as given:
        assert given is data
    assert torch.equal(torch.get_rng_state(), state)


def _random_numbers(fabric):
    torch.manual_seed(fabric.global_rank)
    fabric.setup(gpt())
    drawn = []
    for _ in range(2):
        with fabric.context_parallel(torch.ones(1, 2)):
            drawn.append(torch.rand((), device=fabric.device).item())
    return *drawn, torch.rand((), device=fabric.device).item()


def test_dropout_differs_along_a_sequence_and_is_equal_in_a_tensor_group():
    first, second, outside = zip(*mesh_job("context=2,tensor=2").run(_random_numbers), strict=True)
    assert first[0] == first[1] != first[2] == first[3]
    assert set(first).isdisjoint(second) and len(set(outside)) == 1


def _half_and_half(fabric, path, dropout, saves):
    """Two steps, with a save or a load between them."""
    torch.manual_seed(fabric.global_rank)
    model = gpt(dropout=dropout)
    return second_step(fabric, model, torch.optim.AdamW(model.parameters(), eps=1e-3, fused=True), path, saves)


def test_a_checkpoint_resumes_on_other_meshes_and_strategies(tmp_path):
    expected = mesh_job("shard=2,tensor=2").run(_half_and_half, tmp_path / "mesh", 0.0, saves=True)[0]
    for job in mesh_job("context=3"), mesh_job("tensor=2"), JOBS["single"]:
        assert_close(job.run(_half_and_half, tmp_path / "mesh", 0.0, saves=False)[0], expected)
    JOBS["zero2"].run(_half_and_half, tmp_path / "zero", 0.0, saves=True)
    assert_close(mesh_job("context=2,tensor=2").run(_half_and_half, tmp_path / "zero", 0.0, saves=False)[0], expected)


def test_with_dropout_a_resume_is_exact_and_new_partners_stay_equal(tmp_path):
    job = mesh_job("context=2,tensor=2")
    expected = job.run(_half_and_half, tmp_path / "mesh", 0.3, saves=True)
    assert_same(job.run(_half_and_half, tmp_path / "mesh", 0.3, saves=False), expected)
    JOBS["ddp2"].run(_half_and_half, tmp_path / "ddp", 0.3, saves=True)
    assert_same(*mesh_job("tensor=2").run(_half_and_half, tmp_path / "ddp", 0.3, saves=False))


@pytest.mark.parametrize(
    ("text", "arguments", "sizes"),
    [
        (" Tensor = 2, context=2,", {"context": 2, "tensor": 2}, [1, 2, 2, 2]),
        ("replicate=-1,tensor=2", {"replicate": -1, "tensor": 2}, [4, 1, 1, 2]),
        ("shard=1,context=8", {"shard": 1, "context": 8}, [1, 1, 8, 1]),
        ("shard=-1", {}, [1, 8, 1, 1]),
    ],
)
def test_text_means_the_same_as_arguments(text, arguments, sizes):
    by_text, by_arguments = (
        Fabric(accelerator="cpu", devices=8, strategy=given).strategy for given in (text, MeshStrategy(**arguments))
    )
    assert list(by_text.sizes.values()) == list(by_arguments.sizes.values()) == sizes
    assert Config.parse(None, by_text.name, None, None, None).strategy == by_arguments.name


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ("tensor=4", "takes 4 rank.*does not divide the job's 6.*such as .*tensor=3"),
        ("shard=2,context=2", "takes 4 rank.*is not the job's 6.*'shard=2,context=3'"),
        ("shard=-1,tensor=-1", "only one size"),
        ("tensor=0", "tensor=0 is not valid"),
        ("tensor=two", "at 'tensor=two'"),
        ("tensor=2,tensor=3", "each axis once"),
        ("tp=2", "Did you mean 'tensor'"),
        ("tensor", "needs sizes"),
        ("pipeline=2", "Pipeline parallelism is not supported"),
        (lambda: MeshStrategy(pipeline=2), "Pipeline parallelism is not supported"),
        ("expert=4", "expert=4 does not divide the 6 rank"),
        ("replicate=2,expert=2", "expert=2 does not divide the 3 rank"),
        ("expert=-1", "takes no ranks of its own"),
        ("ep=2", "Did you mean 'expert'"),
        (lambda: MeshStrategy(expert_modules=3), "expert_modules=3 is not valid"),
        (lambda: MeshStrategy(tensor=2.0), "tensor=2.0 is not valid"),
        (lambda: MeshStrategy(sharding_strategy="HYBRID_SHARD"), "`replicate` and `shard`"),
        (lambda: MeshStrategy(tensor_plan={"up": "columns"}), "style 'columns' for 'up'"),
        (lambda: MeshStrategy(tensor_plan=["up"]), "Map patterns"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(strategy, message):
    with pytest.raises(ConfigError, match=message):
        Fabric(accelerator="cpu", devices=6, strategy=strategy() if callable(strategy) else strategy)


def test_a_tensor_group_across_machines_is_noted(caplog):
    Fabric(accelerator="cpu", devices=2, num_nodes=2, strategy="tensor=4")
    assert "tensor=4 does not divide the 2 rank" in caplog.text
    caplog.clear()
    Fabric(accelerator="cpu", devices=2, num_nodes=2, strategy="tensor=2")
    assert "does not divide" not in caplog.text
