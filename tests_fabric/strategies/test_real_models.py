"""What programs do with real models, under FSDP and tensor parallelism, against one process."""

import copy
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from fabric.errors import UsageError
from tests_fabric.helpers.costs import collectives
from tests_fabric.helpers.gpt import LENGTH, VOCABULARY, batches, gemma3, gpt, llama, loss_of, mesh_job, sgd
from tests_fabric.helpers.harness import assert_close, on_ranks, seeded, share, weights

MESHES = ["shard=3", "tensor=2", pytest.param("shard=2,tensor=2", marks=pytest.mark.slow)]


def _same_steps(fabric, plain, loss, tolerance=2e-5, steps=2, prepare=lambda model: None):
    """Train a copy on this rank's rows, and the model itself on all. `loss` may run backward passes itself."""
    model = copy.deepcopy(plain)
    prepare(model)
    model, optimizer = fabric.setup(model, sgd(model))
    plain = copy.deepcopy(plain).to(fabric.device)
    plain_optimizer = sgd(plain)
    for tokens, _, _ in batches(steps):
        fabric.backward(loss(model, *share(fabric, [tokens])))
        loss(plain, tokens.to(fabric.device)).backward()
        for one in (optimizer, plain_optimizer):
            one.step()
            one.zero_grad()
    assert_close(weights(model), weights(plain), tolerance)
    return model, plain


# Parts of a model


def embedding_first(model, tokens):
    return model(inputs_embeds=model.get_input_embeddings()(tokens) * 1.5, labels=tokens).loss


def head_in_chunks(model, tokens, call=lambda function, *args: function(*args)):
    def chunk_loss(hidden, labels):
        return loss_of(model.lm_head(hidden), labels)

    hidden = model.model(tokens).last_hidden_state
    return sum(call(chunk_loss, *chunk) for chunk in zip(hidden.chunk(3, 1), tokens.chunk(3, 1), strict=True)) / 3


def head_in_recomputed_chunks(model, tokens):
    return head_in_chunks(model, tokens, lambda *args: checkpoint(*args, use_reentrant=False))


def head_in_reentrant_chunks(model, tokens):
    return head_in_chunks(model, tokens, lambda *args: checkpoint(*args, use_reentrant=True))


def a_backward_pass_for_each_chunk(model, tokens):
    hidden = model.model(tokens).last_hidden_state
    detached = hidden.detach().requires_grad_()
    for part, labels in zip(detached.chunk(2, 1), tokens.chunk(2, 1), strict=True):
        (loss_of(model.lm_head(part), labels) / 2).backward()
    return (hidden * detached.grad).sum()


def parts_of_blocks(model, tokens):
    body = model.model
    hidden = body.layers[1].mlp(body.layers[0].input_layernorm(body.embed_tokens(tokens)))
    return loss_of(model.lm_head(hidden), tokens) + model(tokens, labels=tokens).loss


def _parts(fabric, tied, untied):
    tokens = next(batches())[0].to(fabric.device)
    for loss in (
        embedding_first,
        head_in_chunks,
        head_in_recomputed_chunks,
        head_in_reentrant_chunks,
        a_backward_pass_for_each_chunk,
        parts_of_blocks,
    ):
        model, plain = _same_steps(fabric, tied, loss)
    _same_steps(fabric, untied, head_in_recomputed_chunks)
    for evaluating in (torch.no_grad, torch.inference_mode):
        with evaluating():
            assert_close(head_in_chunks(model.eval(), tokens), head_in_chunks(plain.eval(), tokens), 1e-4)
    with fabric.full_parameters(model), collectives() as calls:
        assert_close(head_in_chunks(model, tokens), head_in_chunks(plain, tokens), 1e-4)
        assert not calls


@pytest.mark.parametrize("mesh", MESHES)
def test_parts_of_a_transformers_model(mesh):
    mesh_job(mesh).run(_parts, llama(), llama(tie_word_embeddings=False))


def block_by_block(model, tokens):
    hidden = model.embed(tokens)
    for block in model.blocks:
        hidden = block(hidden, None)
    return loss_of(model.head(hidden), tokens)


@on_ranks(["fsdp2"])
def test_a_block_may_run_before_the_model_has(fabric):
    model, plain = fabric.setup(gpt()), gpt().to(fabric.device)
    hidden, tokens = torch.ones(1, 2, 24, device=fabric.device), torch.ones(1, 2, device=fabric.device).long()
    assert_close(model.blocks[1](hidden, None), plain.blocks[1](hidden, None))
    assert_close(model(tokens, tokens), plain(tokens, tokens))
    _same_steps(fabric, gpt(), block_by_block)


@on_ranks(["fsdp2"])
def test_a_part_does_not_run_on_weights_without_values(fabric):
    model = nn.Sequential(nn.Linear(2, 2))
    model.table = nn.Parameter(torch.empty(2, 2, device="meta"))
    with pytest.raises(UsageError, match="table"):
        fabric.setup(model)[0](torch.ones(2, device=fabric.device))


@on_ranks(["fsdp2"], precision="bf16-mixed")
def test_parts_take_and_return_fp32_in_mixed_precision(fabric):
    def loss(model, tokens):
        hidden = model.blocks[0].attention(model.embed(tokens), None)
        assert hidden.dtype == torch.float32
        return checkpoint(lambda hidden: loss_of(model.head(hidden), tokens), hidden, use_reentrant=False)

    _same_steps(fabric, gpt(), loss, tolerance=5e-3)


def _encoder(fabric, model):
    def loss(model, tokens):
        return model(encoder_outputs=model.get_encoder()(tokens), labels=tokens).loss

    _same_steps(fabric, model, loss, 1e-4)


def test_an_encoder():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": VOCABULARY, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    with seeded(0):
        config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
    mesh_job("shard=2").run(_encoder, model)


# Activation checkpointing and compilation


def padded(model, tokens, **options):
    mask = torch.ones_like(tokens)
    mask[:, -2:] = 0
    return model(tokens, attention_mask=mask, labels=tokens, **options).loss


def continued_from_a_cache(model, tokens):
    with torch.no_grad():
        _, cache = model(tokens[:, :5]).values()
    return loss_of(model(tokens[:, 5:], None, None, cache).logits, tokens[:, 5:])


def asking_for_a_cache(model, tokens):
    return padded(model, tokens, use_cache=True)


def _checkpointed(fabric, models):
    for plain in models:
        for loss in (padded, asking_for_a_cache, continued_from_a_cache):
            model, _ = _same_steps(fabric, plain, loss, 1e-4)
        tokens = next(batches())[0].to(fabric.device)
        assert list(model(tokens)) == ["logits"]
        with torch.no_grad():
            assert len(model(tokens)) == 2


def _is_decoder_layer(module):
    return type(module).__name__.endswith("DecoderLayer")


@pytest.mark.parametrize("mesh", MESHES)
def test_checkpointing_with_a_key_value_cache(mesh):
    mesh_job(mesh, activation_checkpointing_policy=_is_decoder_layer).run(_checkpointed, [llama("Qwen3"), gemma3()])


def _checkpointed_with_states(fabric, plain):
    model, _ = _same_steps(fabric, plain, asking_for_a_cache, 2e-4, steps=1)
    with pytest.raises(UsageError, match="changed in place.*use_cache=False"):
        fabric.backward(continued_from_a_cache(model, next(batches())[0].to(fabric.device)))


@pytest.mark.slow
def test_checkpointing_linear_attention():
    sizes = {f"linear_{name}": 2 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
    model = llama("Qwen3_5", "Qwen3_5Text", head_dim=8, layer_types=["linear_attention", "full_attention"], **sizes)
    mesh_job("shard=2", activation_checkpointing_policy=_is_decoder_layer).run(_checkpointed_with_states, model)


def _compiled_blocks(fabric, plain):
    def compile_blocks(model):
        for block in model.model.layers:
            block.compile(backend="aot_eager")

    torch.compiler.reset()
    _same_steps(fabric, plain, head_in_chunks, prepare=compile_blocks)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["shard=2", "tensor=2", "shard=2,tensor=2"])
def test_compiling_each_block(mesh):
    mesh_job(mesh).run(_compiled_blocks, llama(use_cache=False))


# Convolutions and averages


def convolutions():
    with seeded(0):
        layers = [nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5), nn.Conv2d(5, 4, 1), nn.Conv2d(4, 2, 2)]
        return nn.Sequential(*layers)


def image_loss(model, tokens):
    images = torch.outer(tokens.flatten().float(), torch.arange(4.0, device=tokens.device)).sin().view(-1, 2, 4, 6)
    return (model(images.contiguous(memory_format=torch.channels_last)) - 1).square().mean() / 4


@on_ranks(["fsdp3"])
def test_channels_last(fabric):
    convert = partial(nn.Module.to, memory_format=torch.channels_last)
    model, plain = _same_steps(fabric, convolutions(), image_loss, prepare=convert)
    model.to(memory_format=torch.channels_last)
    tokens = next(batches())[0].to(fabric.device)
    assert_close(image_loss(model.eval(), tokens), image_loss(plain.eval(), tokens))

    with fabric.init_module(empty_init=True):
        empty = convolutions().to(memory_format=torch.channels_last)
    fabric.backward(image_loss(fabric.setup(empty), tokens))


def _averages(model, set_up, backward, rows, loss):
    emas = [AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)]
    emas += [AveragedModel(model, avg_fn=get_ema_avg_fn(0.5), use_buffers=True), AveragedModel(model)]
    by_hand, emas, model = set_up(copy.deepcopy(model)), list(map(set_up, emas)), set_up(model)
    optimizer = sgd(model)
    for tokens, _, _ in batches(3):
        optimizer.zero_grad()
        backward(loss(model, rows(tokens)))
        optimizer.step()
        for ema in emas:
            ema.update_parameters(model)
        old, new = ([t for t in one.state_dict().values() if t.is_floating_point()] for one in (by_hand, model))
        torch._foreach_mul_(old, 0.75)
        torch._foreach_add_(old, new, alpha=0.25)
        torch._foreach_sub_(old, torch._foreach_sub(old, new), alpha=0.5)
    return [weights(one) for one in (by_hand, *emas)]


def _same_averages(fabric, model, loss):
    device, plain = fabric.device, copy.deepcopy(model)
    expected = _averages(plain, lambda one: one.to(device), torch.Tensor.backward, lambda t: t.to(device), loss)
    assert_close(_averages(model, fabric.setup, fabric.backward, lambda t: share(fabric, [t])[0], loss), expected, 1e-4)


def test_averages_with_batch_norm():
    mesh_job("shard=3").run(_same_averages, convolutions(), image_loss)


@pytest.mark.parametrize("mesh", MESHES[1:])
def test_averages_of_a_transformers_model(mesh):
    mesh_job(mesh).run(_same_averages, llama(), padded)


# Ranks with different kinds of input

IMAGE = VOCABULARY - 1


def llava():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=2)
    text = llama(tie_word_embeddings=False).config
    with seeded(0):
        config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE)
        return transformers.LlavaForConditionalGeneration(config)


def _multimodal_loss(model, rank, has_images, device):
    generator = torch.Generator().manual_seed(rank)
    tokens, options = torch.randint(IMAGE, (2, LENGTH), generator=generator), {}
    if has_images:
        tokens[:, :4], options["pixel_values"] = IMAGE, torch.randn(2, 3, 4, 4, generator=generator).to(device)
    return model(input_ids=tokens.to(device), labels=tokens.to(device), **options).loss


def _mixed_inputs(fabric, build, selections):
    original = build()  # here, since transformers returns hidden states only where a model's constructor has run
    ranks, rank = range(fabric.data_world_size), fabric.data_rank
    steps = [[{0}], [{1}, set()], [set()], [set(ranks)], [set(ranks), {1}]]  # by micro-batch, the ranks with images
    for trained in selections:
        plain = copy.deepcopy(original)
        for name, parameter in plain.named_parameters():
            parameter.requires_grad_(any(part in name for part in trained))
        model = fabric.setup(copy.deepcopy(plain))
        optimizer, plain_optimizer = (
            torch.optim.SGD(one.parameters(), lr=0.2, weight_decay=0.1) for one in (model, plain.to(fabric.device))
        )
        optimizer = fabric.setup_optimizers(optimizer)
        for step in steps:
            for index, with_images in enumerate(step):
                with fabric.no_backward_sync(model, enabled=index < len(step) - 1):
                    fabric.backward(_multimodal_loss(model, rank, rank in with_images, fabric.device))
                total = sum(_multimodal_loss(plain, other, other in with_images, fabric.device) for other in ranks)
                (total / len(ranks)).backward()
            for one in (optimizer, plain_optimizer):
                one.step()
                one.zero_grad()
        assert_close(weights(model), weights(plain), 1e-4)
    with torch.no_grad():
        assert_close(*(_multimodal_loss(one, rank, rank == 1, fabric.device) for one in (model, plain)), 1e-4)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("shard=3", {}),
        pytest.param("shard=2", {"accumulate_unsharded": True}, marks=pytest.mark.slow),
        pytest.param("shard=2", {"auto_wrap_policy": _is_decoder_layer}, marks=pytest.mark.slow),
        pytest.param("shard=2", {"activation_checkpointing_policy": _is_decoder_layer}, marks=pytest.mark.slow),
        pytest.param("shard=2,tensor=2", {}, marks=pytest.mark.slow),
    ],
)
def test_only_some_ranks_have_images(mesh, options):
    selections = [[""], ["projector", "language_model.layers.1"], ["vision_tower.", "language_model.layers.0"]]
    pytest.importorskip("transformers")
    mesh_job(mesh, **options).run(_mixed_inputs, llava, selections)


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.image_encoder = nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.Linear(8, 8))
        self.embed, self.layers = nn.Embedding(VOCABULARY, 8), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, VOCABULARY))

    def forward(self, input_ids, labels, pixel_values=None):
        hidden = self.embed(input_ids)
        if pixel_values is not None:
            hidden = hidden + self.image_encoder(pixel_values)[:, None]
        return Output(loss_of(self.layers(hidden), labels))


class Output(NamedTuple):
    loss: torch.Tensor


def captioner():
    with seeded(0):
        return Captioner()


def test_only_some_ranks_have_images_for_a_hand_written_model():
    mesh_job("shard=3").run(_mixed_inputs, captioner, [[""], ["image_encoder", "layers.1"]])
