"""Fine-tune sentence embeddings with a contrastive loss. Run it again, and it resumes.

    fabric run --devices 2 examples/sentence_embeddings.py

The pairs are generated here: a query gives a time of day in words, and its document gives it on the 24-hour clock. The
other documents of the global batch, from all ranks, are a query's negatives, so more ranks give more of them.
OUT/export gets the encoder and its tokenizer, for `from_pretrained`.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, random_split
from transformers import AutoModel, AutoTokenizer

from fabric import Fabric

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEMPERATURE = 0.05
HOURS = ["twelve", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
PARTS_OF_THE_DAY = ["at night", "in the morning", "in the afternoon", "in the evening"]


def options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--out", type=Path, default="runs/sentence-embeddings", help="for checkpoints and the export")
    parser.add_argument("--epochs", type=int, default=4, help="epochs in all")
    parser.add_argument("--batch-size", type=int, default=32, help="pairs per rank")
    parser.add_argument("--lr", type=float, default=2e-4, help="the learning rate")
    return parser.parse_args(arguments)


def pairs() -> list[tuple[str, str]]:
    """One for each minute of the day, such as ("12 minutes to nine in the evening", "departure 20:48")."""
    found = []
    for hour in range(24):
        for minute in range(60):
            if minute <= 30:
                words = f"{minute} minutes past {HOURS[hour % 12]}"
            else:
                words = f"{60 - minute} minutes to {HOURS[(hour + 1) % 12]}"
            found.append((f"{words} {PARTS_OF_THE_DAY[hour // 6]}", f"departure {hour:02}:{minute:02}"))
    return found


def embed(model: nn.Module, tokens: dict[str, Tensor]) -> Tensor:
    """The mean of a text's token vectors, without the padding, scaled to length 1."""
    vectors = model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)
    return F.normalize(vectors.sum(1), dim=-1)


@torch.no_grad()
def evaluate(fabric: Fabric, model: nn.Module, loader: DataLoader) -> str:
    """How often a query's own document is the nearest of all held-out ones."""
    model.eval()
    batches = [(embed(model, queries), embed(model, documents)) for queries, documents in loader]
    queries, documents = fabric.gather(tuple(torch.cat(side) for side in zip(*batches, strict=True)))
    right = (queries @ documents.T).argmax(1) == torch.arange(len(queries), device=fabric.device)
    return f"recall@1 {right.float().mean():.1%} on {len(right)} held-out queries"


def main(fabric: Fabric, args: argparse.Namespace) -> None:
    fabric.seed_everything(0)
    with fabric.rank_zero_first(local=True):  # one download a machine
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModel.from_pretrained(args.model)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=args.lr))

    def collate(rows: list[tuple[str, str]]) -> list[dict[str, Tensor]]:
        return [tokenizer(list(side), padding=True, return_tensors="pt") for side in zip(*rows, strict=True)]

    train_set, held_out_set = random_split(pairs(), [0.82, 0.18])
    train = fabric.setup_dataloader(DataLoader(train_set, args.batch_size, shuffle=True, collate_fn=collate))
    held_out = fabric.setup_dataloader(DataLoader(held_out_set, args.batch_size, collate_fn=collate))

    state = {"model": model, "optimizer": optimizer, "loader": train}
    if fabric.resume(args.out / "checkpoints", state):
        fabric.print(f"resumed after epoch {train.epoch}")
    else:
        fabric.print(f"before: {evaluate(fabric, model, held_out)}")

    model.train()
    while train.epoch < args.epochs:
        for queries, documents in train:
            optimizer.zero_grad()
            # Gradients flow through `gather`. With both sides gathered, query i belongs to document i, even in a last
            # batch of which the ranks have unequal parts.
            queries, documents = fabric.gather((embed(model, queries), embed(model, documents)))
            targets = torch.arange(len(queries), device=fabric.device)
            loss = F.cross_entropy(queries @ documents.T / TEMPERATURE, targets)
            fabric.backward(loss)
            optimizer.step()
        fabric.checkpoint(args.out / "checkpoints", state, step=train.epoch, keep=2)
        fabric.print(f"epoch {train.epoch}: loss {loss:.4f} on the last {len(queries)} pairs", flush=True)

    fabric.print(f"after: {evaluate(fabric, model, held_out)}")
    fabric.save_pretrained(args.out / "export", model)
    if fabric.is_global_zero:
        tokenizer.save_pretrained(args.out / "export")
    fabric.print(f"exported to {args.out / 'export'}")


if __name__ == "__main__":
    Fabric().launch(main, options())
