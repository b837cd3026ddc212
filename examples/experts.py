"""Fine-tune a mixture of experts on four ranks, go on with two, and export it for `from_pretrained`.

    fabric run --devices 4 --strategy expert=4 examples/experts.py --steps 50
    fabric run --devices 2 --strategy expert=2 examples/experts.py --steps 100

Each rank reads and holds only its own experts. The global batch is fixed, and the balancing loss is taken over all of
it, so every mesh takes the steps of one process. Without --model, a tiny Qwen3-MoE with random weights stands in.
"""

import argparse
import itertools
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, Qwen3MoeConfig

from fabric import Fabric

GLOBAL_BATCH, LENGTH, BALANCING_WEIGHT = 16, 32, 0.01


def options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="the folder of a mixture of experts and its tokenizer")
    parser.add_argument("--out", type=Path, default="runs/experts", help="where checkpoints go, and are resumed from")
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps in all")
    parser.add_argument("--lr", type=float, default=3e-3, help="the learning rate; try 1e-5 for a pretrained model")
    return parser.parse_args(arguments)


def write_tiny_model(folder: Path) -> None:
    tokenizer = ByT5Tokenizer(extra_ids=0)  # a token for each byte
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def balancing_loss(fabric: Fabric, router_logits: tuple[Tensor, ...], k: int) -> Tensor:
    """Least when all experts get equal shares. It is not a mean over samples, so it needs the sums of all ranks."""
    probabilities = torch.cat(router_logits).float().softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(k).indices, 1.0)
    sums = probabilities.sum(0), chosen.sum(0), len(chosen)
    probability, load, count = fabric.all_reduce(sums, reduce_op="sum", sync_grads=True)
    return len(load) * (probability / count * load / count).sum()


def main(fabric: Fabric, args: argparse.Namespace) -> None:
    if GLOBAL_BATCH % fabric.data_world_size:
        raise SystemExit(f"{fabric.data_world_size} ranks cannot share a batch of {GLOBAL_BATCH}. Change GLOBAL_BATCH.")
    fabric.seed_everything(0)
    folder = args.model or args.out / "base"
    with fabric.rank_zero_first():
        if args.model is None and not folder.exists():
            write_tiny_model(folder)
    fabric.seed_everything(0)  # again, since one rank may have drawn the weights

    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = " ".join(" ".join(topics.values()).split())[:50_000]  # Python's own help
    rows = torch.tensor(tokenizer(text)["input_ids"]).unfold(0, LENGTH + 1, LENGTH)
    loader = fabric.setup_dataloader(DataLoader(rows, GLOBAL_BATCH // fabric.data_world_size, shuffle=True))

    with fabric.init_module(empty_init=True):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.get_default_dtype())
    fabric.load_raw(folder, model)
    model = fabric.setup(model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=args.lr))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    step = fabric.resume(args.out / "checkpoints", state) or 0
    fabric.print(f"starting at step {step}")

    batches = (batch for _ in itertools.count() for batch in loader)  # epoch after epoch
    while step < args.steps:
        batch = next(batches)
        optimizer.zero_grad()
        output = model(batch[:, :-1], output_router_logits=True, use_cache=False)
        loss = F.cross_entropy(output.logits.flatten(0, 1), batch[:, 1:].flatten())
        balance = balancing_loss(fabric, output.router_logits, model.config.num_experts_per_tok)
        fabric.backward(loss + BALANCING_WEIGHT * balance)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        step += 1
        if step % 25 == 0 or step == args.steps:
            fabric.checkpoint(args.out / "checkpoints", state, step=step, keep=2)
            fabric.print(f"step {step}: loss {fabric.all_reduce(loss.detach()):.4f}, balancing loss {balance:.4f}")

    fabric.save_pretrained(args.out / "export", model)
    if fabric.is_global_zero:
        tokenizer.save_pretrained(args.out / "export")
    fabric.print(f"exported to {args.out / 'export'}")


if __name__ == "__main__":
    Fabric().launch(main, options())
