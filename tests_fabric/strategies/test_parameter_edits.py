"""Edits of sharded parameters: right inside `full_parameters`, and outside it an error that names that call."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from fabric.errors import UsageError
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.gpt import VOCABULARY, batches, gpt, llama, logits_of, loss_of, mesh_job, sgd
from tests_fabric.helpers.harness import JOBS, assert_close, command, seeded, share, weights, whole

MESHES = ["shard=3", "tensor=2", pytest.param("shard=2,tensor=2", marks=pytest.mark.slow)]


def mean_for_new_rows(weight):
    weight[20:] = weight[:20].mean(0)


def copy_a_row(weight):
    weight.data[7] = weight.data[1]


def one_element(weight):
    weight[-1, 2] += 1


ROW_WRITES = {
    "mean for new rows": mean_for_new_rows,
    "copy a row": copy_a_row,
    "one element": one_element,
    "zero a row": lambda weight: weight.data[7].zero_(),
    "narrow": lambda weight: weight.narrow(0, 2, 3).mul_(2),
    "chunk": lambda weight: weight.detach().chunk(3)[1].fill_(0.5),
    "flat view": lambda weight: weight.view(-1)[:3].neg_(),
    "init of a transposed slice": lambda weight: nn.init.ones_(weight[3:5].T),
}


@torch.no_grad()
def _write_rows(write, fabric, model, plain):
    shard, expected = model.blocks[0].up.weight, plain.blocks[0].up.weight
    with pytest.raises(UsageError, match=r"'blocks.0.up.weight' is sharded.*full_parameters"):
        write(shard)
    with fabric.full_parameters(model):
        write(model.blocks[0].up.weight)
    write(expected)
    assert_close(whole(shard), expected)


@torch.no_grad()
def _draw_rows(fabric, model, plain):
    with pytest.raises(UsageError, match="full_parameters"):
        nn.init.normal_(model.blocks[0].up.weight[:2])


@torch.no_grad()
def _write_a_column_and_read_rows(fabric, model, plain):
    shard, expected = model.blocks[0].up.weight, plain.blocks[0].up.weight
    shard[:, 1].zero_()  # a column is a view of each rank's own shard
    expected[:, 1] = 0
    assert_close(whole(shard[2:5] * 2), expected[2:5] * 2)
    assert_close(whole(shard[2].clone().add_(1)), expected[2] + 1)
    assert shard[2].full_tensor().tolist() == expected[2].tolist() and shard[2, 3].item() == expected[2, 3].item()
    assert "tensor" in repr(shard[2])
    assert_close(whole(shard), expected)


def _write_rows_of_a_gradient(fabric, model, plain):
    fabric.backward(logits_of(model, *share(fabric, next(batches())[:2])).sum())
    with pytest.raises(UsageError, match="This gradient is sharded"):
        model.blocks[0].up.weight.grad[:5].zero_()


def _assign_data(fabric, model, plain):
    shard, expected = model.blocks[0].up.weight, plain.blocks[0].up.weight
    inputs = share(fabric, next(batches())[:2])
    fabric.backward(logits_of(model, *inputs).sum())
    with fabric.full_parameters(model):
        model.blocks[0].up.weight.data = expected.data = expected.data * 2
    assert_close(weights(model), weights(plain))
    shard.data = torch.ones_like(expected)
    with pytest.raises(UsageError, match="assigned to its `.data`.*full_parameters"):
        model(*inputs)


def _read_statistics(fabric, model, plain):
    shard, expected = model.blocks[0].up.weight.detach(), plain.blocks[0].up.weight.detach()
    for statistic in (torch.norm, torch.sum, torch.max):
        with pytest.raises(UsageError, match=r"only its own part.*\.full_tensor\(\)"):
            statistic(shard).item()
        assert statistic(shard).full_tensor().item() == pytest.approx(statistic(expected).item(), abs=1e-4)
    assert nn.utils.get_total_norm([shard]).full_tensor().item() == pytest.approx(expected.norm().item())


@torch.no_grad()
def _ask_any_and_all(fabric, model, plain):
    shard, expected = model.blocks[0].up.weight, plain.blocks[0].up.weight
    largest = expected.max().item()  # on one rank only
    assert (shard == largest).any() and not (shard > largest).any()
    assert (shard <= largest).all() and not (shard < largest).all()


def _draw_a_truncated_normal(fabric, model, plain):
    """torch draws again for as long as `any` value is out of bounds."""
    shard, expected = model.blocks[0].up.weight, plain.blocks[0].up.weight
    for weight in (shard, expected):
        torch.manual_seed(0)
        nn.init.trunc_normal_(weight, a=-1, b=1)
    assert whole(shard).abs().max() <= 1
    if fabric.device.type == "cpu":  # on a GPU, shards have a random sequence of their own
        assert_close(whole(shard), expected)


EDITS = {
    **{name: partial(_write_rows, write) for name, write in ROW_WRITES.items()},
    "random rows": _draw_rows,
    "a column, and reading rows": _write_a_column_and_read_rows,
    "rows of a gradient": _write_rows_of_a_gradient,
    "assignment to data": _assign_data,
    "a statistic as a number": _read_statistics,
    "any and all": _ask_any_and_all,
    "a truncated normal": _draw_a_truncated_normal,
}


def _beside_a_plain_model(fabric, edit):
    edit(fabric, fabric.setup(gpt()), gpt().to(fabric.device))


@cases(EDITS)
@pytest.mark.parametrize(
    "mesh",
    [
        "shard=3",
        pytest.param("tensor=2", marks=pytest.mark.slow),
        pytest.param("shard=2,tensor=2", marks=pytest.mark.slow),
    ],
)
def test_writes_to_a_part_of_a_parameter(mesh, case):
    case.run(mesh_job(mesh), _beside_a_plain_model)


def _run_edit(fabric, edit):
    model = fabric.setup(nn.Linear(4, 4))
    with torch.no_grad():
        edit(model.weight, torch.ones(4, 4, device=fabric.device))


def zero_a_row(weight, values):
    weight[1] = 0


def write_listed_rows(weight, values):
    weight[[0, 2]] = values[:2]


@pytest.mark.parametrize("edit", [torch.sub, torch.Tensor.copy_, zero_a_row, write_listed_rows])
def test_launch_adds_advice_to_torchs_error(edit):
    with pytest.raises(UsageError, match=r"(?s)full_parameters.*torch's error was"):
        JOBS["fsdp2"].run(_run_edit, edit)


@pytest.mark.slow
def test_a_scripts_report_has_that_advice(tmp_path):
    lines = [
        "import torch, fabric",
        "model = fabric.Fabric().setup(torch.nn.Linear(4, 4))",
        "model.bias + torch.ones(4)",
    ]
    (tmp_path / "train.py").write_text("\n".join(lines))
    result = command("run", "--accelerator=cpu", "--devices=2", "--strategy=fsdp", "train.py", cwd=tmp_path)
    assert result.returncode == 1 and "train.py:3" in result.stderr and "full_parameters" in result.stderr


def _merge_and_resize(fabric, plain):
    model, tokens = fabric.setup(copy.deepcopy(plain)), next(batches())[0].to(fabric.device)
    with pytest.raises(UsageError, match=r"from 24 to 32 tokens. Call resize_token_embeddings\(\) before"):
        model.resize_token_embeddings(VOCABULARY + 1, pad_to_multiple_of=16)
    assert model.resize_token_embeddings(VOCABULARY) is model.get_input_embeddings()
    if fabric.strategy.sizes["tensor"] == 1:  # the adapter is sharded too, so DTensor can merge it
        model.merge_adapter()
        assert_close(model(tokens).logits, plain.to(fabric.device)(tokens).logits, 1e-4)
        model.unmerge_adapter()
    with fabric.full_parameters(model):
        merged = model.merge_and_unload()
    with torch.no_grad():
        assert_close(merged(tokens).logits, plain.to(fabric.device)(tokens).logits, 1e-4)


@pytest.mark.parametrize("mesh", MESHES)
def test_unloading_an_adapter_and_resizing(mesh):
    peft = pytest.importorskip("peft")
    with seeded(1):
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        model = peft.get_peft_model(llama(), config)
    mesh_job(mesh).run(_merge_and_resize, model)


def _clip_inside(fabric):
    model, plain = gpt(), gpt()
    model, optimizer = fabric.setup(model, sgd(model))
    batch = next(batches())
    tokens, positions, labels = share(fabric, batch)
    fabric.backward(logits_of(model, tokens, positions).square().mean())
    logits_of(plain, *batch[:2]).square().mean().backward()
    with fabric.full_parameters(model):
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        model.positions.weight.grad = None
        with pytest.raises(UsageError, match="A backward pass cannot"):
            loss_of(logits_of(model, tokens, positions), labels).backward()
    assert_close(whole(norm), nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
    plain.positions.weight.grad = None
    optimizer.step()
    sgd(plain).step()
    assert_close(weights(model), weights(plain))


@pytest.mark.parametrize("cpu_offload", [False, True])
def test_clipping_inside_the_block(cpu_offload):
    mesh_job("shard=3", cpu_offload=cpu_offload).run(_clip_inside)
