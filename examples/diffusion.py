"""Train a small diffusion model on scikit-learn's 8x8 digits, and draw new ones. Run it again, and it resumes.

    fabric run --devices 2 examples/diffusion.py

All ranks have one seed, yet in the training loop each draws its own noise. OUT/export gets a pipeline for
`DDPMPipeline.from_pretrained`, and OUT/samples.png has 64 of its samples. Without --model, the weights start at random.
"""

import argparse
import math
from pathlib import Path

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset

from fabric import Fabric

HELD_OUT, SAMPLING_STEPS = 200, 50


def options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="the name or folder of a DDPMPipeline for 8x8 grey images, such as an export")
    parser.add_argument("--out", type=Path, default="runs/diffusion", help="for checkpoints, the export and samples")
    parser.add_argument("--epochs", type=int, default=50, help="epochs in all")
    parser.add_argument("--batch-size", type=int, default=32, help="images per rank")
    parser.add_argument("--lr", type=float, default=2e-3, help="the learning rate at the start")
    return parser.parse_args(arguments)


def digits() -> Tensor:
    """The images, with values from -1 to 1."""
    return torch.tensor(load_digits().images / 8 - 1, dtype=torch.float32).unsqueeze(1)


def new_pipeline() -> DDPMPipeline:
    unet = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
    )
    return DDPMPipeline(unet, DDPMScheduler(beta_schedule="squaredcos_cap_v2"))


def draw_noise(scheduler: DDPMScheduler, images: Tensor) -> tuple[Tensor, Tensor]:
    """Noise for each image, and a time step, which says how much of it to add."""
    timesteps = torch.randint(scheduler.config.num_train_timesteps, (len(images),), device=images.device)
    return torch.randn_like(images), timesteps


def errors(model: nn.Module, scheduler: DDPMScheduler, images: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    """For each image, the mean squared error of the noise that the model sees in it."""
    predicted = model(scheduler.add_noise(images, noise, timesteps), timesteps).sample
    return (predicted - noise).square().mean((1, 2, 3))


@torch.no_grad()
def evaluate(fabric: Fabric, model: nn.Module, scheduler: DDPMScheduler, loader: DataLoader) -> str:
    model.eval()
    losses = fabric.gather(torch.cat([errors(model, scheduler, *batch) for batch in loader]))
    return f"loss {losses.mean():.4f} on {len(losses)} held-out images"


def save_samples(pipeline: DDPMPipeline, path: Path) -> None:
    samples = pipeline(64, num_inference_steps=SAMPLING_STEPS, output_type="np").images
    figure = Figure()
    for axes, sample in zip(figure.subplots(8, 8).flat, samples, strict=True):
        axes.imshow(sample, cmap="gray_r")
        axes.set_axis_off()
    figure.savefig(path)


def main(fabric: Fabric, args: argparse.Namespace) -> None:
    fabric.seed_everything(0)
    with fabric.rank_zero_first(local=True):  # one download a machine
        pipeline = DDPMPipeline.from_pretrained(args.model) if args.model else new_pipeline()
    model, optimizer = fabric.setup(pipeline.unet, torch.optim.AdamW(pipeline.unet.parameters(), lr=args.lr))
    # A checkpoint does not hold this function, so a run that is resumed with more --epochs still decays until its end.
    lr_schedule = LambdaLR(optimizer, lambda epoch: (1 + math.cos(math.pi * epoch / args.epochs)) / 2)
    scheduler = pipeline.scheduler  # of the noise

    images = digits()
    train_images, held_out_images = images[:-HELD_OUT], images[-HELD_OUT:]
    held_out_set = TensorDataset(held_out_images, *draw_noise(scheduler, held_out_images))  # one noise for all scores
    train = fabric.setup_dataloader(DataLoader(train_images, args.batch_size, shuffle=True))
    held_out = fabric.setup_dataloader(DataLoader(held_out_set, args.batch_size))

    state = {"model": model, "optimizer": optimizer, "lr_schedule": lr_schedule, "loader": train}
    if fabric.resume(args.out / "checkpoints", state):
        fabric.print(f"resumed after epoch {train.epoch}")
    else:
        fabric.print(f"before: {evaluate(fabric, model, scheduler, held_out)}")

    while train.epoch < args.epochs:
        model.train()
        for images in train:
            optimizer.zero_grad()
            fabric.backward(errors(model, scheduler, images, *draw_noise(scheduler, images)).mean())
            optimizer.step()
        lr_schedule.step()
        fabric.checkpoint(args.out / "checkpoints", state, step=train.epoch, keep=2)
        if train.epoch % 10 == 0:
            fabric.print(f"epoch {train.epoch}: {evaluate(fabric, model, scheduler, held_out)}", flush=True)

    fabric.print(f"after: {evaluate(fabric, model, scheduler, held_out)}")
    export = args.out / "export"
    fabric.save_pretrained(export / "unet", model)
    if fabric.is_global_zero:
        scheduler.save_pretrained(export / "scheduler")
        pipeline.save_config(export)
        save_samples(DDPMPipeline.from_pretrained(export).to(fabric.device), args.out / "samples.png")
        print(f"exported to {export}, and 64 samples are in {args.out / 'samples.png'}")


if __name__ == "__main__":
    Fabric().launch(main, options())
