"""The loop of docs/reference/from-accelerate.md as it is written for Accelerate, and the calls of its table."""

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object, set_seed
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
set_seed(0)

inputs = torch.randn(96, 8)
data = TensorDataset(inputs, (inputs.sum(1) > 0).long())
model = torch.nn.Linear(8, 2)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2 * accelerator.num_processes)
train, test = DataLoader(data, batch_size=6), DataLoader(data, batch_size=31)
model, optimizer, train, test, scheduler = accelerator.prepare(model, optimizer, train, test, scheduler)

for _ in range(3):
    for x, y in train:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.cross_entropy(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
accelerator.save_state("state")

with torch.no_grad():
    right = torch.cat([accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in test])

rank = accelerator.process_index
own = (rank, accelerator.local_process_index, accelerator.num_processes, accelerator.is_main_process)
with accelerator.main_process_first():
    pass
accelerator.wait_for_everyone()
result = {
    "weights": accelerator.unwrap_model(model).state_dict(),
    "lr": scheduler.get_last_lr(),
    "right": (len(right), right.sum()),
    "ranks": gather_object([own]),
    "mean": accelerator.reduce(torch.tensor(rank + 1.0), "mean"),
    "gathered": accelerator.gather(torch.full((2,), rank)),
    "broadcast": broadcast_object_list([f"from {rank}"])[0],
    "skipped": accelerator.optimizer_step_was_skipped,
}
if accelerator.is_main_process:
    torch.save(result, "result.pt")
accelerator.end_training()
