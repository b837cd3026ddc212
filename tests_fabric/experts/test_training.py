"""Under the expert axis, a loop takes the steps of one process."""

import copy

import pytest
import torch
from torch import nn

from tests_fabric.experts.models import (
    MODELS,
    Experts,
    assert_as_one_process,
    by_hand,
    deepseek,
    expert_job,
    gpt_oss,
    mixtral,
    qwen,
    with_lora,
)
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.gpt import GPTBlock, batches, logits_of, loss_of, sgd, train, trained, trained_plainly
from tests_fabric.helpers.harness import assert_close, assert_same, share, weights, whole

OTHER_MESHES = [
    *("shard=4,expert=4", "shard=4,expert=2", "replicate=2,shard=2,expert=2"),
    *("shard=2,tensor=2,expert=2", "shard=2,tensor=2,expert=4", "replicate=2,tensor=2"),
]
CONTEXT_MESHES = ["context=2,expert=2,shard=1", "shard=2,context=2,expert=4", "context=2,tensor=2,expert=2"]


@pytest.fixture(scope="module")
def built():
    """Each of MODELS, built once and not on every rank."""
    return {name: build() for name, build in MODELS.items()}


def _train_built(fabric, name, built):
    return trained(fabric, built[name])


def _assert_case_as_one_process(mesh, case, built):
    expected = trained_plainly(copy.deepcopy(built[case.value]))
    for result in case.run(expert_job(mesh), _train_built, built):
        assert_close(result, expected, 5e-5)


@cases(list(MODELS))
@pytest.mark.parametrize(
    "mesh", ["shard=2,expert=2", "tensor=2", *(pytest.param(mesh, marks=pytest.mark.slow) for mesh in OTHER_MESHES)]
)
def test_a_model_trains_as_in_one_process(mesh, case, built):
    _assert_case_as_one_process(mesh, case, built)


@pytest.mark.slow
@cases([name for name in MODELS if name != "gpt-oss"])  # whose own attention `context` cannot split
@pytest.mark.parametrize("mesh", CONTEXT_MESHES)
def test_a_model_with_split_sequences_trains_as_in_one_process(mesh, case, built):
    _assert_case_as_one_process(mesh, case, built)


@pytest.mark.slow
def test_with_every_kind_of_axis_and_ranks_that_receive_no_token():
    assert_as_one_process(expert_job("context=2,tensor=2,expert=2"), [by_hand(used=2), with_lora(mixtral())])


@pytest.mark.slow
def test_three_ranks_with_lora_on_one_expert_each():
    """peft's own forward would take a single expert for a linear layer, and gpt-oss stores its weights transposed."""
    models = [by_hand(6), with_lora(gpt_oss(3, intermediate_size=24)), with_lora(qwen(3, moe_intermediate_size=12))]
    assert_as_one_process(expert_job("shard=3,expert=3"), models)


@pytest.mark.slow
def test_an_expert_axis_that_cuts_across_the_tensor_groups():
    assert_as_one_process(expert_job("shard=3,tensor=2,expert=3"), [by_hand(3), by_hand(9)])
    assert_as_one_process(expert_job("shard=6,expert=2"), [by_hand(2), mixtral(2, hidden_size=32)])


def _is_checkpointed(module):
    return isinstance(module, GPTBlock | Experts) or type(module).__name__ == "MixtralExperts"


@pytest.mark.slow
def test_activation_checkpointing_and_the_options_of_fsdp():
    own_way = deepseek()
    own_way.gradient_checkpointing_enable()
    models = [by_hand(used=2), with_lora(mixtral()), own_way, with_lora(deepseek(), ["kv_a_proj_with_mqa"])]
    options = {"activation_checkpointing_policy": _is_checkpointed, "cpu_offload": True}
    assert_as_one_process(expert_job("tensor=2,expert=2", **options), models)


def _accumulated(fabric, model):
    model, optimizer = fabric.setup(model, sgd(model))
    for batch in batches():
        optimizer.zero_grad()
        for index, micro_batch in enumerate(zip(*(tensor.chunk(2) for tensor in share(fabric, batch)), strict=True)):
            tokens, positions, labels = micro_batch
            with fabric.no_backward_sync(model, enabled=index == 0):
                fabric.backward(loss_of(logits_of(model, tokens, positions), labels), weight=(labels != -100).sum())
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize("unsharded", [pytest.param(False, marks=pytest.mark.slow), True])
def test_gradient_accumulation(unsharded):
    job = expert_job("shard=2,expert=2", accumulate_unsharded=unsharded)
    assert_close(job.run(_accumulated, by_hand())[0], trained_plainly(by_hand())[1])


def _in_bf16(fabric, models):
    return [trained(fabric, model, batches(1))[0] for model in models]


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("bf16-true", marks=pytest.mark.slow)])
def test_16_bits(precision):
    models = [by_hand(), gpt_oss(), with_lora(qwen(), ["q_proj"])]
    norms = expert_job("shard=2,expert=2").run(_in_bf16, models, precision=precision)[0]
    assert_close(norms, [trained_plainly(model, batches(1))[0] for model in models], 0.1)


def _balanced_step(model, batch, total):
    """The manual's balancing loss. `total` sums over the ranks."""
    tokens, positions, labels = batch
    output = model(input_ids=tokens, position_ids=positions, output_router_logits=True)
    probabilities = torch.cat(output.router_logits).softmax(-1)
    chosen = nn.functional.one_hot(probabilities.topk(2).indices, 4).sum((0, 1))
    probability, load, count = total((probabilities.sum(0), chosen, len(probabilities)))
    return loss_of(output.logits, labels) + 4 * (probability * load).sum() / count**2, output.aux_loss


def _with_balancing_loss(fabric, model):
    model = fabric.setup(model)
    batch = share(fabric, next(batches()))
    loss, _ = _balanced_step(model, batch, lambda sums: fabric.all_reduce(sums, reduce_op="sum", sync_grads=True))
    fabric.backward(loss, weight=(batch[2] != -100).sum())
    return [whole(parameter.grad) for parameter in model.parameters()]


@pytest.mark.parametrize("mesh", ["shard=2,expert=2", pytest.param("shard=2,tensor=2", marks=pytest.mark.slow)])
def test_a_balancing_loss_over_all_ranks_is_that_of_one_process(mesh):
    model, batch = mixtral(), next(batches())
    loss, transformers_own = _balanced_step(model, batch, lambda sums: sums)
    assert_close(loss, loss_of(logits_of(model, *batch[:2]), batch[2]) + transformers_own)
    loss.backward()
    expected = [parameter.grad for parameter in model.parameters()]
    assert_close(expert_job(mesh).run(_with_balancing_loss, mixtral())[0], expected)


def _generated(model, rank):
    """The ranks have prompts of different lengths, and stop at different times."""
    prompt = torch.arange(3, 6 + rank, device=model.device)[None]
    return model.generate(prompt, max_new_tokens=3 + rank, do_sample=False, pad_token_id=0).cpu()


def _generate_and_edit(fabric, models):
    results = []
    for model in map(fabric.setup, models):
        model.eval()
        results.append(_generated(model, fabric.data_rank))
        with fabric.full_parameters(model):
            assert torch.equal(_generated(model, fabric.data_rank), results[-1])
            if hasattr(model, "merge_adapter"):
                model.merge_adapter()
        assert torch.equal(_generated(model, fabric.data_rank), results[-1])
    return fabric.data_rank, results


def _assert_generated(by_rank, models):
    for rank, results in by_rank:
        assert_same(results, [_generated(copy.deepcopy(model).eval(), rank) for model in models])


@pytest.mark.parametrize("mesh", ["shard=2,expert=2", pytest.param("shard=2,tensor=2", marks=pytest.mark.slow)])
def test_generate_and_full_parameters(mesh):
    models = [gpt_oss(), deepseek(), with_lora(qwen())]
    _assert_generated(expert_job(mesh).run(_generate_and_edit, models), models)


def _train_and_generate(fabric, models, generating):
    return [trained(fabric, model) for model in models], _generate_and_edit(fabric, generating)


@pytest.mark.cuda
def test_on_gpus():
    """All in one job, since a GPU's rank takes long to start."""
    models, generating = (
        [*(build() for build in MODELS.values()), by_hand(used=2), with_lora(mixtral(2))],
        [with_lora(qwen())],
    )
    job = expert_job("shard=2,tensor=2,expert=2", accelerator="cuda", activation_checkpointing_policy=_is_checkpointed)
    results, generated = zip(*job.run(_train_and_generate, models, generating), strict=True)
    assert_close(results[0], [trained_plainly(model) for model in models], 5e-5)
    _assert_generated(generated, generating)


def _with_dropout(fabric):
    model = by_hand(dropout=0.5)
    model, optimizer = fabric.setup(model, sgd(model))
    train(fabric, model, optimizer, batches())
    return torch.rand(3), weights(model)


def test_dropout_in_the_experts_leaves_tensor_partners_with_one_random_state():
    assert_same(*expert_job("tensor=2").run(_with_dropout))


def _compiled(fabric, model):
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return trained(fabric, model)


@pytest.mark.slow
def test_compiled_blocks():
    assert_close(expert_job("shard=2,expert=2").run(_compiled, by_hand())[0], trained_plainly(by_hand()))
