"""Sequences that are split among ranks."""

import copy
import tempfile
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fabric.errors import ConfigError, UsageError
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.gpt import (
    LENGTH,
    ROWS,
    batches,
    gemma3,
    gpt,
    llama,
    logits_of,
    loss_of,
    mesh_job,
    sgd,
    train,
    trained,
    trained_plainly,
)
from tests_fabric.helpers.harness import JOBS, assert_close, seeded, weights


def padded():
    """Only some rows are padded, and only on the first and the last rank."""
    for tokens, positions, labels in batches():
        mask = torch.ones_like(tokens)
        mask[1, :3] = mask[2, -2:] = 0
        yield tokens, positions, labels.masked_fill(mask == 0, -100), mask


def packed():
    """One document ends just where a rank's part does, so that no rank sees it end."""
    for tokens, positions, labels in batches():
        positions = positions.clone()
        positions[0, 4:] -= 4
        positions[1, 9:] -= 9
        yield tokens, positions, labels


def with_attention_mask(model, tokens, positions, mask):
    return logits_of(model, tokens, positions, attention_mask=mask)


def with_key_mask(model, tokens, positions, mask):
    return logits_of(model, tokens, positions, mask=mask.bool()[:, None, None])


def with_whole_bias(model, tokens, positions):
    bias = torch.arange(12 * LENGTH**2, device=tokens.device).view(12, LENGTH, LENGTH).sin()
    return logits_of(model, tokens, positions, mask=bias)


def checkpointed(model, reentrant):
    for block in model.blocks:
        block.attention.forward = partial(checkpoint, block.attention.forward, use_reentrant=reentrant)
    return model


def _train(fabric, build, data, forward):
    return trained(fabric, build(), list(data()), forward)


def assert_as_one_process(case):
    build, data, forward = case.value
    expected = trained_plainly(build(), list(data()), forward)
    assert_close(case.run(mesh_job("context=3"), _train)[0], expected, 2e-5)


HAND_WRITTEN = {
    "key mask": (gpt, padded, with_key_mask),
    "whole bias": (gpt, batches, with_whole_bias),
    "one key-value head": (partial(gpt, kv_heads=1), batches, logits_of),
    "two key-value heads": (partial(gpt, kv_heads=2), batches, logits_of),
    "checkpoint": (lambda: checkpointed(gpt(), False), batches, logits_of),
    "reentrant checkpoint": (lambda: checkpointed(gpt(), True), batches, logits_of),
}


@cases(HAND_WRITTEN)
def test_a_hand_written_model_trains_as_in_one_process(case):
    assert_as_one_process(case)


def _recomputed_llama():
    model = llama()
    model.gradient_checkpointing_enable()
    return model


LLAMAS = {
    "padding": (llama, padded, with_attention_mask),
    "packed documents": (partial(llama, use_cache=False), packed, logits_of),
    "packed documents and a cache": (partial(llama, use_cache=True), packed, logits_of),
    "packed documents and checkpoints": (_recomputed_llama, packed, logits_of),
    "padding and no causal mask": (partial(llama, is_causal=False), padded, with_attention_mask),
}


@cases(LLAMAS)
def test_a_model_of_transformers_trains_as_in_one_process(case):
    assert_as_one_process(case)


def _multimodal_gemma3():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.SiglipVisionConfig(**sizes, image_size=4, patch_size=2)
    with seeded(0):
        config = transformers.Gemma3Config(text_config=gemma3().config, vision_config=vision, mm_tokens_per_image=4)
        return transformers.Gemma3ForConditionalGeneration(config)


def _body_and_then_head(model, tokens, positions):
    return model.lm_head(model.model(input_ids=tokens, position_ids=positions).last_hidden_state)


def _with_windows(fabric, runs):
    for model, data, forward in runs:
        expected = trained_plainly(copy.deepcopy(model), data, forward)
        assert_close(trained(fabric, model, data, forward), expected, 1e-4)


@pytest.mark.parametrize("mesh", ["context=3", pytest.param("context=2,tensor=2", marks=pytest.mark.slow)])
def test_sliding_windows(mesh):
    mistral = partial(llama, "Mistral", sliding_window=5)
    qwen = partial(llama, "Qwen3", use_sliding_window=True, sliding_window=3, max_window_layers=1)
    runs = [(build(), list(batches()), logits_of) for build in (mistral, gemma3, qwen, _multimodal_gemma3)]
    runs += [(build(), list(padded()), with_attention_mask) for build in (mistral, gemma3)]
    runs += [(build(use_cache=False), list(packed()), logits_of) for build in (mistral, gemma3)]
    runs += [(gemma3(), list(batches()), _body_and_then_head)]
    mesh_job(mesh).run(_with_windows, runs)


def _train_compiled(fabric, model, data, how):
    torch.compiler.reset()
    if how == "after set-up":
        model, optimizer = fabric.setup(model, sgd(model))
        return train(fabric, torch.compile(model, backend="eager"), optimizer, data), weights(model)
    if how == "blocks":
        for block in model.blocks:
            block.compile(backend="aot_eager")
    return trained(fabric, torch.compile(model, backend="aot_eager") if how == "whole" else model, data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "how"),
    [
        (gpt, "whole"),
        (partial(gpt, layers=1), "after set-up"),
        (lambda: checkpointed(gpt(), False), "blocks"),
        (partial(llama, use_cache=False), "whole"),
    ],
)
def test_compiled_models(build, how):
    result = mesh_job("context=2").run(_train_compiled, build(), list(packed()), how)[0]
    assert_close(result, trained_plainly(build(), packed()), 2e-5)


def _compiled_attention(fabric, model, data):
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    masks = []

    def backend(graph, _):
        calls = [node for node in graph.graph.nodes if "scaled_dot_product" in str(node.target)]
        masks.extend(node.args[3] for node in calls)
        with torch._inductor.config.patch(graph_partition=False):
            assert not calls or "all_to_all" in str(get_first_incompatible_cudagraph_node(graph).target)
        return graph.forward

    torch.compiler.reset()
    result = trained(fabric, torch.compile(model, backend=backend), data)
    assert masks and not any(masks)
    return result


@pytest.mark.parametrize("options", [{}, pytest.param({"is_causal": False}, marks=pytest.mark.slow)])
def test_compiled_attention_gets_no_needless_mask_and_stays_out_of_cuda_graphs(options):
    build = partial(llama, use_cache=False, **options)
    result = mesh_job("context=2").run(_compiled_attention, build(), list(batches()))[0]
    assert_close(result, trained_plainly(build(), batches()), 2e-5)


def _masked_mean(fabric):
    model = gpt()
    model, optimizer = fabric.setup(model, sgd(model))
    with fabric.context_parallel(fabric.to_device(next(batches()))) as (tokens, positions, labels):
        losses = F.cross_entropy(
            logits_of(model, tokens, positions).transpose(1, 2), labels.abs() % 7, reduction="none"
        )
        kept = labels != -100
        loss = (losses * kept).sum() / kept.sum()
        fabric.backward(loss.sqrt().square() / 64, weight=kept.sum())
    return loss.item(), fabric.clip_gradients(model, optimizer, max_norm=0).item()


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("16-mixed", 1e-2)])
def test_a_part_with_no_labels_counts_for_nothing(precision, tolerance):
    (first_loss, norm), _ = mesh_job("context=2").run(_masked_mean, precision=precision)
    ((_, expected),) = JOBS["single"].run(_masked_mean)
    assert first_loss != first_loss and norm == pytest.approx(expected, rel=tolerance)


def _batch(fabric):
    return fabric.to_device(next(batches()))


def _ones(fabric, *shape):
    return torch.ones(shape, device=fabric.device)


def _refused(fabric, message, forward, data=None, error=UsageError):
    with pytest.raises(error, match=message), fabric.context_parallel(data or _batch(fabric)) as part:
        forward(*part)


def length_that_does_not_divide(fabric):
    _refused(fabric, "does not divide the sequence length 7", print, [_ones(fabric, 2, 7)], ConfigError)


def tensor_without_a_sequence(fabric):
    _refused(fabric, r"data\[1\] has shape \[12\]", print, [_batch(fabric)[0], _ones(fabric, ROWS)], ConfigError)


def two_lengths(fabric):
    _refused(fabric, "of one length", print, [_ones(fabric, 2, 4), _ones(fabric, 2, 6)], ConfigError)


def no_positions(fabric):
    model = fabric.setup(gpt())
    _refused(fabric, "takes `position_ids` and was given none", lambda tokens, *_: model(tokens))


def no_attention(fabric):
    model = fabric.setup(nn.Embedding(24, 2))
    _refused(fabric, "never called scaled_dot_product_attention", lambda tokens, *_: model(tokens))


def block_inside_a_block(fabric):
    _refused(fabric, "open already", lambda *_: fabric.context_parallel(_batch(fabric)).__enter__())


def save_inside_the_block(fabric):
    model = fabric.setup(gpt())
    state = {"model": model, "optimizer": fabric.setup_optimizers(sgd(model))}
    with tempfile.TemporaryDirectory() as folder:
        path = fabric.broadcast(f"{folder}/inside")
        _refused(fabric, "cannot be saved", lambda *_: fabric.save(path, state))


def backward_after_the_block(fabric):
    model = fabric.setup(gpt())
    with fabric.context_parallel(_batch(fabric)) as (tokens, positions, labels):
        loss = loss_of(model(tokens, positions), labels)
    with pytest.raises(UsageError, match="inside fabric.context_parallel"):
        loss.backward()


def mask_of_one_part(fabric):
    model, mask = fabric.setup(gpt()), _ones(fabric, 6, 6)
    _refused(fabric, r"mask of shape \[1, 1, 6, 6\]", lambda tokens, positions, _: model(tokens, positions, mask))


def heads_that_do_not_divide(fabric):
    model = fabric.setup(gpt(heads=3, kv_heads=3))
    _refused(fabric, "does not divide the 3 attention head", lambda tokens, positions, _: model(tokens, positions))


def multihead_attention(fabric):
    encoder = fabric.setup(nn.TransformerEncoderLayer(2, 2, 2, batch_first=True))
    _refused(fabric, "nn.MultiheadAttention", encoder, [_ones(fabric, 1, 4, 2)])


def cross_attention(fabric):
    _refused(fabric, "Cross-attention", lambda *_: F.scaled_dot_product_attention(*[_ones(fabric, 1, 2, 7, 2)] * 3))


SILENTLY_WRONG = [
    length_that_does_not_divide,
    tensor_without_a_sequence,
    two_lengths,
    no_positions,
    no_attention,
    block_inside_a_block,
    save_inside_the_block,
    backward_after_the_block,
    mask_of_one_part,
    heads_that_do_not_divide,
    multihead_attention,
    cross_attention,
]


@cases(SILENTLY_WRONG)
def test_what_would_be_silently_wrong_is_refused(case):
    case.run(mesh_job("context=2"))


def _refuse_model(fabric, name, models):
    message, model, names = models[name]
    model = fabric.setup(model)
    with pytest.raises(UsageError, match=message), fabric.context_parallel(fabric.to_device(next(packed()))) as part:
        model(**dict(zip(names, part, strict=False)))


@pytest.fixture(scope="module")
def unsplittable():
    """The message, the model, and the arguments that it is given."""
    peft, usual = pytest.importorskip("peft"), ["input_ids", "position_ids"]
    lora = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM"))
    classifier = pytest.importorskip("transformers").LlamaForSequenceClassification(llama(pad_token_id=0).config)
    classifier = peft.get_peft_model(classifier, peft.LoraConfig(task_type="SEQ_CLS"))
    return {
        "classifier": ("classifies a whole sequence", classifier, usual),
        "packed and not causal": ("positions of packed documents", llama(is_causal=False), usual),
        "labels": ("given `labels`", llama(), [*usual, "labels"]),
        "no positions": ("was given none", lora, ["input_ids"]),
        "eager attention": ("attn_implementation='sdpa'", llama(attn_implementation="eager"), usual),
        "sliding window": ("sliding_window=8", llama(sliding_window=8), usual),
    }


@cases(["classifier", "packed and not causal", "labels", "no positions", "eager attention", "sliding window"])
def test_transformers_models_that_cannot_be_split_are_refused(case, unsplittable):
    case.run(mesh_job("context=2"), _refuse_model, unsplittable)
