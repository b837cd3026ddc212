"""Give a pretrained ResNet a new head, and fine-tune it on scikit-learn's digits. Run it again, and it resumes.

    fabric run --devices 2 examples/image_classification.py

Batch norm uses the global batch. What is validated is an exponential moving average (EMA) of the weights and of batch
norm's statistics. Training stops once that no longer improves, and OUT/export gets the best one, for `from_pretrained`.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset, random_split
from transformers import AutoModelForImageClassification

from fabric import Fabric

CLASSES = {digit: str(digit) for digit in range(10)}
EMA_DECAY = 0.9  # for an epoch of 20 steps; a long run would take 0.999


def options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="microsoft/resnet-18", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--out", type=Path, default="runs/image-classification", help="for checkpoints and the export")
    parser.add_argument("--epochs", type=int, default=15, help="the most epochs in all")
    parser.add_argument("--patience", type=int, default=2, help="stop after this many epochs without a better score")
    parser.add_argument("--batch-size", type=int, default=32, help="images per rank")
    parser.add_argument("--lr", type=float, default=3e-4, help="the learning rate")
    return parser.parse_args(arguments)


def digits() -> TensorDataset:
    """The 8x8 grey images, as 32x32 ones with three channels and values from -1 to 1."""
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images / 8 - 1, dtype=torch.float32).view(-1, 1, 8, 8)
    return TensorDataset(F.interpolate(images, size=32, mode="bilinear").repeat(1, 3, 1, 1), torch.tensor(labels))


@torch.no_grad()
def accuracy(fabric: Fabric, model: nn.Module, loader: DataLoader) -> float:
    """The same number on every rank, so all of them take the same decision to save or to stop."""
    model.eval()
    right = torch.cat([model(images).logits.argmax(1) == labels for images, labels in loader])
    return fabric.gather(right).float().mean().item()


def main(fabric: Fabric, args: argparse.Namespace) -> None:
    fabric.seed_everything(0)
    train_set, validation_set, test_set = random_split(digits(), [0.7, 0.15, 0.15])
    train = fabric.setup_dataloader(DataLoader(train_set, args.batch_size, shuffle=True))
    validation = fabric.setup_dataloader(DataLoader(validation_set, args.batch_size))
    test = fabric.setup_dataloader(DataLoader(test_set, args.batch_size))

    with fabric.rank_zero_first(local=True):  # one download a machine
        model = AutoModelForImageClassification.from_pretrained(
            args.model,
            id2label=CLASSES,
            label2id={name: index for index, name in CLASSES.items()},
            ignore_mismatched_sizes=True,  # the head has another size, and so gets new weights
        )
    # The EMA copies the model before set-up, and is set up too, so that FSDP shards both alike.
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY), use_buffers=True)
    ema = fabric.setup(averaged)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=args.lr))

    state = {"model": model, "ema": ema, "optimizer": optimizer, "loader": train, "best": -1.0, "bad_epochs": 0}
    if fabric.resume(args.out / "checkpoints", state):
        fabric.print(f"resumed after epoch {train.epoch}")
    else:
        fabric.print(f"before: accuracy {accuracy(fabric, ema, test):.1%} on {len(test_set)} test images")

    model.train()
    while train.epoch < args.epochs and state["bad_epochs"] < args.patience:
        for images, labels in train:
            optimizer.zero_grad()
            fabric.backward(F.cross_entropy(model(images).logits, labels))
            optimizer.step()
            ema.update_parameters(model)

        score = accuracy(fabric, ema, validation)
        if score > state["best"]:
            state["best"], state["bad_epochs"] = score, 0
            fabric.save(args.out / "best.ckpt", {"ema": ema})  # before the checkpoint that says it was saved
        else:
            state["bad_epochs"] += 1
        fabric.checkpoint(args.out / "checkpoints", state, step=train.epoch, keep=2)
        fabric.print(f"epoch {train.epoch}: validation accuracy {score:.1%}, best {state['best']:.1%}", flush=True)

    fabric.load(args.out / "best.ckpt", {"ema": ema})
    fabric.print(f"after: accuracy {accuracy(fabric, ema, test):.1%} on {len(test_set)} test images")
    fabric.save_pretrained(args.out / "export", averaged.module)  # the ResNet inside the EMA
    fabric.print(f"exported to {args.out / 'export'}")


if __name__ == "__main__":
    Fabric().launch(main, options())
