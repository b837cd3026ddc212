"""Fine-tune a language model on a text file. Kill it at any time and start it again: it ends at the same weights.

    fabric run --devices 2 examples/finetune.py [--text FILE]
    fabric run --devices 2 examples/finetune.py --fsdp-bf16 --out runs/finetune-fsdp
    fabric run --devices 2 --strategy fsdp examples/finetune.py --lora --out runs/lora
    fabric run --devices 2 --strategy fsdp examples/finetune.py --4bit --out runs/qlora

The model is built empty and each rank reads its shards, so under FSDP none ever holds all of it. At the end, OUT/export
has the model for `from_pretrained`, or with --lora the adapter for `PeftModel.from_pretrained`.

Paragraphs differ in length, so each micro-batch is weighted by its tokens, and a step is that of one large batch.
"""

import argparse
import itertools
import math
import re
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fabric import Fabric
from fabric.plugins import BitsandbytesPrecision

IGNORED = -100
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: the help topics that ship with Python)")
    parser.add_argument("--out", default="runs/finetune", help="where checkpoints go, and are resumed from")
    parser.add_argument("--steps", type=positive, default=200, help="optimizer steps in all")
    parser.add_argument("--batch-size", type=positive, default=4, help="paragraphs per rank and micro-batch")
    parser.add_argument("--accumulate", type=positive, default=2, help="micro-batches per step")
    parser.add_argument("--length", type=positive, default=128, help="the most tokens kept of a paragraph")
    parser.add_argument("--lr", type=float, help="the learning rate (default: 1e-4, or 1e-3 for an adapter)")
    parser.add_argument("--save-every", type=positive, default=20, help="steps between checkpoints")
    parser.add_argument("--prompt", default="A function definition")
    parser.add_argument("--fsdp-bf16", action="store_true", help="shard with FSDP, and gather the weights in bf16")
    parser.add_argument("--lora", action="store_true", help="freeze the model, and train a LoRA adapter")
    parser.add_argument("--4bit", dest="nf4", action="store_true", help="--lora, with the frozen weights in 4 bits")
    args = parser.parse_args()
    if args.nf4 and args.fsdp_bf16:
        parser.error("--4bit chooses the precision itself. To shard, use `fabric run --strategy fsdp`")
    args.lora |= args.nf4
    if args.lr is None:
        args.lr = 1e-3 if args.lora else 1e-4
    return args


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def paragraphs(path: Path | None) -> list[str]:
    text = path.read_text(encoding="utf-8") if path else "\n\n".join(topics.values())
    found = (" ".join(part.split()) for part in re.split(r"\n\s*\n", text))
    return list(dict.fromkeys(filter(None, found)))  # no duplicates, so that what is held out is not trained on


def download(name: str) -> Path:
    """The folder of a model's configuration and weights."""
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*config.json", "model*.safetensors", "model*.index.json"]))


def pretrained(fabric: Fabric, args: argparse.Namespace, folder: Path) -> nn.Module:
    """The set-up model. It is built without weights, and each rank then reads the ones that it keeps."""
    with fabric.init_module(empty_init=True):
        config = AutoConfig.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.get_default_dtype())  # not that of the files
    fabric.load_raw(folder, model)  # before set-up, which then has nothing of the base to initialise
    if args.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    return fabric.setup(model)


def collate(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Inputs and their next tokens. Padding lies to the right, where a causal model never looks."""
    pad = partial(pad_sequence, batch_first=True)
    tensors = [torch.tensor(row) for row in rows]
    return pad([row[:-1] for row in tensors]), pad([row[1:] for row in tensors], padding_value=IGNORED)


def loss_and_tokens(model: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(inputs, use_cache=False).logits
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
    return loss, (targets != IGNORED).sum()


@torch.no_grad()
def evaluate(fabric: Fabric, model: nn.Module, loader: DataLoader) -> str:
    model.eval()
    sums = torch.zeros(2, device=fabric.device)
    for batch in loader:
        loss, tokens = loss_and_tokens(model, *batch)
        sums += torch.stack([loss * tokens, tokens])
    total, tokens = fabric.all_reduce(sums, reduce_op="sum").tolist()
    return f"held-out perplexity {math.exp(total / tokens):.2f} over {tokens:.0f} tokens"


def main(fabric: Fabric, args: argparse.Namespace) -> None:
    fabric.seed_everything(fabric.global_rank)  # so dropout differs by rank; weights and order are rank 0's
    with fabric.rank_zero_first(local=True):  # one download a machine
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        folder = download(args.model)
    texts = paragraphs(args.text)
    if len(texts) < 2:
        raise SystemExit(f"{args.text} has {len(texts)} paragraph(s). Give at least two, with blank lines between.")
    rows = tokenizer(texts, truncation=True, max_length=args.length)["input_ids"]
    rows = [[*row, tokenizer.eos_token_id] for row in rows]
    batched = partial(DataLoader, batch_size=args.batch_size, collate_fn=collate)
    train = fabric.setup_dataloader(batched([row for index, row in enumerate(rows) if index % 20], shuffle=True))
    held_out = fabric.setup_dataloader(batched(rows[::20]), exact=True)

    model = pretrained(fabric, args, folder)  # in a resumed run too, since checkpoints leave the frozen weights out
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(trained, lr=args.lr))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": train}
    adapter_only = {"model": lambda name, _: "lora_" in name} if args.lora else None
    step = fabric.resume(args.out, state) or 0
    fabric.print(f"resumed at step {step}" if step else f"before: {evaluate(fabric, model, held_out)}", flush=True)

    model.train()
    batches = (batch for _ in itertools.count() for batch in train)  # epoch after epoch
    while step < args.steps:
        optimizer.zero_grad()
        sums = torch.zeros(2, device=fabric.device)
        for left in reversed(range(args.accumulate)):
            with fabric.no_backward_sync(model, enabled=left > 0):
                loss, tokens = loss_and_tokens(model, *next(batches))
                fabric.backward(loss, weight=tokens)
            sums += torch.stack([loss.detach() * tokens, tokens])
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        scheduler.step()
        step += 1
        stopping = fabric.should_stop()
        if stopping or step % args.save_every == 0 or step in (1, args.steps):
            fabric.checkpoint(args.out, state, step=step, keep=2, filter=adapter_only)
            total, tokens = fabric.all_reduce(sums, reduce_op="sum").tolist()
            fabric.print(f"step {step}: loss {total / tokens:.5f}, saved", flush=True)
        if stopping:
            return

    fabric.print(f"after: {evaluate(fabric, model, held_out)}")
    fabric.save_pretrained(f"{args.out}/export", model)
    if fabric.is_global_zero and "://" not in args.out:  # a tokenizer can write only to a local folder
        tokenizer.save_pretrained(f"{args.out}/export")
    # Every rank generates the same tokens, because all of them must take part in a sharded model's forward.
    prompt = fabric.to_device(dict(tokenizer(args.prompt, return_tensors="pt")))
    tokens = model.generate(**prompt, max_new_tokens=30, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    fabric.print(tokenizer.decode(tokens[0], skip_special_tokens=True))


if __name__ == "__main__":
    args = options()
    if args.nf4:
        fabric = Fabric(plugins=BitsandbytesPrecision("nf4-dq", dtype=torch.float32, ignore_modules={"lm_head"}))
    elif args.fsdp_bf16:
        fabric = Fabric(strategy="fsdp", precision="bf16-mixed")
    else:
        fabric = Fabric()  # `fabric run` chooses the strategy and the precision
    fabric.launch(main, args)
