"""The four recipes in examples/, on tiny random models of the same architectures, and on a few rows of their data."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch
from torch.utils.data import Subset

from fabric import Fabric
from tests_fabric.helpers.harness import JOBS, assert_close, assert_same, command

PACKAGES = ("transformers", "tokenizers", "diffusers", "sklearn", "matplotlib")
transformers, tokenizers, diffusers, _, _ = map(pytest.importorskip, PACKAGES)

from examples import diffusion, image_classification, sentence_embeddings, seq2seq  # noqa: E402

GLOBAL_BATCH = 12
TOKENS = torch.tensor([[2, 5, 3, 7], [6, 4, 2, 1]])
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def write_tokenizer(folder, pairs):
    """It has a token for each word and digit of the pairs. Returns the number of tokens."""
    steps = tokenizers.pre_tokenizers
    split = steps.Sequence([steps.Whitespace(), steps.Digits(individual_digits=True)])
    words = sorted({word for pair in pairs for text in pair for word, _ in split.pre_tokenize_str(text)})
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = split
    options = {"pad_token": "<pad>", "eos_token": "</s>", "model_input_names": ["input_ids", "attention_mask"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(folder)
    return len(vocabulary)


def tiny_resnet(folder, dropout):
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic", "num_labels": 3}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def tiny_bert(folder, dropout):
    words = write_tokenizer(folder, sentence_embeddings.pairs())
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return transformers.BertModel(transformers.BertConfig(vocab_size=words, **sizes, **dropouts))


def tiny_t5(folder, dropout):
    words = write_tokenizer(folder, seq2seq.pairs())
    sizes = {"vocab_size": words, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=dropout, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def tiny_pipeline(folder, dropout):
    sizes = {"sample_size": 8, "in_channels": 1, "out_channels": 1, "layers_per_block": 1, "norm_num_groups": 2}
    blocks = {"block_out_channels": [8], "down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(**sizes, **blocks, dropout=dropout)
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(num_train_timesteps=100))


def strictly(auto_class):
    def load(folder):
        model, loading = auto_class.from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values())
        return model

    return load


@dataclass(frozen=True)
class Recipe:
    example: ModuleType
    build: Callable
    load: Callable
    forward: Callable
    smaller: dict
    """Replaces globals of the example. The last batch then has one row or three, so two ranks get unequal parts."""
    held_out: int


def returning(value):
    return lambda: value


IMAGE = Recipe(
    image_classification,
    tiny_resnet,
    strictly(transformers.AutoModelForImageClassification),
    lambda model: model(IMAGES).logits,
    {"digits": returning(Subset(image_classification.digits(), range(35)))},
    held_out=5,
)
SENTENCES = Recipe(
    sentence_embeddings,
    tiny_bert,
    strictly(transformers.AutoModel),
    lambda model: model(TOKENS).last_hidden_state,
    {"pairs": returning(sentence_embeddings.pairs()[::45])},
    held_out=5,
)
SEQ2SEQ = Recipe(
    seq2seq,
    tiny_t5,
    strictly(transformers.AutoModelForSeq2SeqLM),
    lambda model: model(TOKENS, labels=TOKENS).logits,
    {"pairs": returning(seq2seq.pairs(18)), "LONGEST_ANSWER": 3},
    held_out=3,
)
DIFFUSION = Recipe(
    diffusion,
    tiny_pipeline,
    lambda folder: diffusers.DDPMPipeline.from_pretrained(folder).unet,
    lambda model: model(IMAGES[:, :1, :8, :8], 7).sample,
    {"digits": returning(diffusion.digits()[:22]), "HELD_OUT": 7, "SAMPLING_STEPS": 2},
    held_out=7,
)
each_recipe = pytest.mark.parametrize(
    "recipe", [IMAGE, SENTENCES, SEQ2SEQ, DIFFUSION], ids=lambda recipe: recipe.example.__name__.split(".")[1]
)
pytestmark = pytest.mark.cpu_only("the ranks inherit the examples' smaller data by a fork")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Stop(Exception):
    """Stands for the end of the process."""


def outputs_after_training(fabric, recipe, args):
    """Run the example, and return the outputs of the model that it scores: the first that it sets up."""
    with mock.patch.object(fabric, "setup", wraps=fabric.setup) as setup:
        recipe.example.main(fabric, args)
    with torch.no_grad():
        return recipe.forward(setup.call_args_list[0].args[0].eval())


def stopped_after(fabric, recipe, args, epochs):
    """Run the example, and stop it after one more step than that many epochs."""
    checkpoints = mock.patch.object(fabric, "checkpoint", wraps=fabric.checkpoint)
    backward, is_done = fabric.backward, False

    def backward_or_stop(*arguments, **options):
        nonlocal is_done
        if is_done:
            raise Stop
        is_done = saved.call_count == epochs
        backward(*arguments, **options)

    with checkpoints as saved, mock.patch.object(fabric, "backward", backward_or_stop), suppress(Stop):
        recipe.example.main(fabric, args)


@dataclass
class Runs:
    """Runs of one recipe, each in a folder of its own, from one pretrained model."""

    recipe: Recipe
    folder: Path
    capfd: pytest.CaptureFixture

    def pretrain(self, dropout):
        torch.manual_seed(0)
        self.recipe.build(self.folder / "model", dropout).save_pretrained(self.folder / "model")

    def options(self, job, out, epochs=2):
        batch_size = GLOBAL_BATCH // JOBS[job].ranks
        folders = ["--model", str(self.folder / "model"), "--out", str(self.folder / out)]
        return self.recipe.example.options([*folders, f"--epochs={epochs}", f"--batch-size={batch_size}", "--lr=0.01"])

    def run(self, job, out, epochs=2, precision=None):
        """What the example prints."""
        self.capfd.readouterr()
        JOBS[job].run(self.recipe.example.main, self.options(job, out, epochs), precision=precision)
        return self.capfd.readouterr().out

    def export(self, out):
        return self.recipe.load(self.folder / out / "export")


@pytest.fixture
def runs(recipe, tmp_path, monkeypatch, capfd):
    for name, value in recipe.smaller.items():
        monkeypatch.setattr(recipe.example, name, value)
    return Runs(recipe, tmp_path, capfd)


def noise_from_the_images(scheduler, images):
    """Takes the place of random noise, which is each rank's own."""
    return images.flip(2, 3), (images.sum((1, 2, 3)) * 8).long() % 100


@each_recipe
@pytest.mark.parametrize("job", ["ddp2", slow("ddp3"), slow("fsdp3")])
def test_several_ranks_train_and_score_as_one_process(recipe, job, runs, monkeypatch):
    monkeypatch.setattr(diffusion, "draw_noise", noise_from_the_images)
    runs.pretrain(dropout=0.0)
    # Adam magnifies the rounding of a gradient that should be zero, so this needs fp64.
    expected, output = (runs.run(name, name, precision="64-true") for name in ("single", job))
    assert output.splitlines()[:-1] == expected.splitlines()[:-1]  # the last line names the folder
    assert re.search(f"^after: .* on {recipe.held_out} ", output, re.MULTILINE)
    assert_close(runs.export(job).state_dict(), runs.export("single").state_dict(), 1e-5)


@pytest.mark.slow
@each_recipe
@pytest.mark.parametrize(("job", "precision"), [("ddp2", "32-true"), ("ddp2", "bf16-mixed"), ("fsdp2", "bf16-mixed")])
def test_a_stopped_run_ends_at_the_same_weights(recipe, job, precision, runs):
    runs.pretrain(dropout=0.1)
    straight = runs.run(job, "straight", precision=precision)
    JOBS[job].run(stopped_after, recipe, runs.options(job, "stopped"), epochs=1, precision=precision)
    assert not (runs.folder / "stopped/export").exists()
    resumed = runs.run(job, "stopped", precision=precision)
    assert resumed.startswith("resumed after epoch 1\n")
    assert resumed.splitlines()[-2] == straight.splitlines()[-2]  # the score
    assert_same(runs.export("stopped").state_dict(), runs.export("straight").state_dict())
    assert_same(*(last_checkpoint(runs.folder / out)["model"] for out in ("stopped", "straight")))


def last_checkpoint(out):
    return Fabric(accelerator="cpu").load(max(out.glob("checkpoints/checkpoint-*")))


@each_recipe
@pytest.mark.parametrize("job", ["ddp2", slow("fsdp2")])
def test_the_export_is_the_trained_model(recipe, job, runs):
    runs.pretrain(dropout=0.1)
    trained, _ = JOBS[job].run(outputs_after_training, recipe, runs.options(job, "out", epochs=1))
    exported, pretrained = runs.export("out"), recipe.load(runs.folder / "model")
    with torch.no_grad():
        assert_same(recipe.forward(exported), trained)
    assert not torch.equal(next(exported.parameters()), next(pretrained.parameters()))


@pytest.mark.parametrize("recipe", [IMAGE], ids=["image_classification"])
def test_early_stopping_keeps_its_count_across_a_resume_and_exports_the_best_ema(recipe, runs, monkeypatch):
    def run(epochs, scores):
        monkeypatch.setattr(image_classification, "accuracy", mock.Mock(side_effect=scores))
        return re.findall(r"^epoch (\d+)", runs.run("single", "out", epochs), re.MULTILINE)

    runs.pretrain(dropout=0.0)
    assert run(2, [0.0, 0.5, 0.7, 0.0]) == ["1", "2"]  # the first and last scores are the test set's
    best = last_checkpoint(runs.folder / "out")
    assert run(3, [0.6, 0.0]) == ["3"]
    assert run(9, [0.7, 0.0]) == ["4"]
    assert run(9, [0.0]) == []

    exported = runs.export("out").state_dict()
    assert_same(exported, {name: best["ema"][f"module.{name}"] for name in exported})
    pretrained = recipe.load(runs.folder / "model").state_dict()
    for name in [name for name in exported if name.endswith("running_mean")]:
        assert not torch.equal(exported[name], best["model"][name]) and not torch.equal(
            exported[name], pretrained[name]
        )


@pytest.mark.slow
def test_diffusion_learns_from_random_weights_by_the_command_in_its_docstring(tmp_path):
    arguments = re.search(r"fabric (run .*) examples/", diffusion.__doc__)[1].split()
    done = command(*arguments, diffusion.__file__, "--epochs", 1, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"loss (\S+) on 200 held-out images", done.stdout))
    assert after < before / 2
    assert (tmp_path / "runs/diffusion/samples.png").read_bytes().startswith(b"\x89PNG")
