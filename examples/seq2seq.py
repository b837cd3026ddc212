"""Fine-tune T5 to turn an order into a list, and score what it generates. Run it again, and it resumes.

    fabric run --devices 2 examples/seq2seq.py

The pairs are generated here, such as "I need two pears and ten eggs." and "pears: 2, eggs: 10". The lists differ in
length, so each rank's loss is weighted by its tokens, and a step is that of one large batch. OUT/export gets the model
and its tokenizer, for `from_pretrained`.
"""

import argparse
import random
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedTokenizerBase

from fabric import Fabric

IGNORED, LONGEST_ANSWER = -100, 24
OPENINGS = ["I need", "Please send", "We would like", "Bring us"]
GOODS = ["apples", "pears", "eggs", "onions", "lemons", "carrots", "candles", "towels", "plates", "pencils"]
NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "ten": 10, "a dozen": 12}


def options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google-t5/t5-small", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--out", type=Path, default="runs/seq2seq", help="for checkpoints and the export")
    parser.add_argument("--epochs", type=int, default=2, help="epochs in all")
    parser.add_argument("--batch-size", type=int, default=8, help="pairs per rank")
    parser.add_argument("--lr", type=float, default=5e-4, help="the learning rate")
    return parser.parse_args(arguments)


def pairs(count: int = 625) -> list[tuple[str, str]]:
    """Orders and their lists. No order comes twice, so what is held out is not trained on."""
    generator, found = random.Random(0), {}
    while len(found) < count:
        items = [(generator.choice(list(NUMBERS)), good) for good in generator.sample(GOODS, generator.randint(1, 3))]
        order = " and ".join(f"{number} {good}" for number, good in items)
        answer = ", ".join(f"{good}: {NUMBERS[number]}" for number, good in items)
        found[f"{generator.choice(OPENINGS)} {order}."] = answer
    return list(found.items())


@torch.no_grad()
def evaluate(fabric: Fabric, model: nn.Module, tokenizer: PreTrainedTokenizerBase, loader: DataLoader) -> str:
    model.eval()
    right = []
    for inputs, _, answers in loader:
        tokens = model.generate(**inputs, max_new_tokens=LONGEST_ANSWER, do_sample=False)
        texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        right += [text == answer for text, answer in zip(texts, answers, strict=True)]
    right = fabric.gather(right)  # the loader gives each sample to one rank, and repeats none
    return f"exact match {sum(right) / len(right):.1%} on {len(right)} held-out orders"


def main(fabric: Fabric, args: argparse.Namespace) -> None:
    fabric.seed_everything(0)
    with fabric.rank_zero_first(local=True):  # one download a machine
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForSeq2SeqLM.from_pretrained(args.model)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=args.lr))

    def collate(rows: list[tuple[str, str]]) -> tuple[dict[str, Tensor], Tensor, list[str]]:
        orders, answers = map(list, zip(*rows, strict=True))
        inputs = tokenizer(orders, padding=True, return_tensors="pt")
        targets = tokenizer(text_target=answers, padding=True, return_tensors="pt")
        return inputs, targets["input_ids"].masked_fill(targets["attention_mask"] == 0, IGNORED), answers

    train_set, held_out_set = random_split(pairs(), [0.8, 0.2])
    train = fabric.setup_dataloader(DataLoader(train_set, args.batch_size, shuffle=True, collate_fn=collate))
    held_out = fabric.setup_dataloader(DataLoader(held_out_set, 4 * args.batch_size, collate_fn=collate))

    state = {"model": model, "optimizer": optimizer, "loader": train}
    if fabric.resume(args.out / "checkpoints", state):
        fabric.print(f"resumed after epoch {train.epoch}")
    else:
        fabric.print(f"before: {evaluate(fabric, model, tokenizer, held_out)}")

    model.train()
    while train.epoch < args.epochs:
        sums = torch.zeros(2, device=fabric.device)
        for inputs, labels, _ in train:
            optimizer.zero_grad()
            loss, tokens = model(**inputs, labels=labels).loss, (labels != IGNORED).sum()
            fabric.backward(loss, weight=tokens)  # the loss is a mean over that many tokens
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            sums += torch.stack([loss.detach() * tokens, tokens])
        fabric.checkpoint(args.out / "checkpoints", state, step=train.epoch, keep=2)
        total, tokens = fabric.all_reduce(sums, reduce_op="sum").tolist()
        fabric.print(f"epoch {train.epoch}: loss {total / tokens:.4f} per token", flush=True)

    fabric.print(f"after: {evaluate(fabric, model, tokenizer, held_out)}")
    fabric.save_pretrained(args.out / "export", model)
    if fabric.is_global_zero:
        tokenizer.save_pretrained(args.out / "export")
    fabric.print(f"exported to {args.out / 'export'}")


if __name__ == "__main__":
    Fabric().launch(main, options())
