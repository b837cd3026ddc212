"""A script that loads, saves, logs and tidies up in every usual way, all in its first step."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fabric import Fabric
from fabric.loggers import CSVLogger


def main(fabric):
    shutil.rmtree("out/old")
    os.remove("out/notes.txt")
    Path("out/new/deep").mkdir(parents=True)
    Path("out/settings.json").write_text(json.dumps({"rows": 8}))
    rows = json.loads(Path("out/settings.json").read_text())["rows"]
    logging.basicConfig(filename="out/train.log", level=logging.INFO, force=True)
    fabric.logger.log_hyperparams({"rows": rows})

    model = nn.Sequential(nn.Embedding(1024, 1024), nn.Linear(1024, 1024, bias=False))
    nn.init.trunc_normal_(model[1].weight, std=0.02, a=-0.04, b=0.04)
    model.load_state_dict(torch.load("out/weights.pt"))
    fabric.load_raw("out/model.ckpt", model)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), fused=True))
    tokens = torch.load("out/tokens.pt")
    assert tokens.tolist() == list(range(1024))
    loader = fabric.setup_dataloader(DataLoader(TensorDataset(tokens), batch_size=rows, num_workers=1, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    assert fabric.resume("out", state) is None
    with torch.inference_mode():
        assert model(fabric.to_device(tokens[:rows])).shape == (rows, 1024)
    try:
        for step, (batch,) in enumerate(loader):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch), batch)
            fabric.backward(loss)
            optimizer.step()
            logging.info("loss %.3f, mean %s", loss.item(), fabric.all_reduce(loss.detach()))
            fabric.log("loss", loss, step)
            fabric.save("out/model.ckpt", state, blocking=False).result()
            fabric.checkpoint("out", state, step, keep=1)
            fabric.save_pretrained("out/export", model)
            torch.save(model.state_dict(), "out/weights.tmp")
            os.replace("out/weights.tmp", "out/weights.pt")
            np.save("out/new/deep/loss.npy", loss.detach().cpu().numpy())
            shutil.copy("out/settings.json", "out/model.ckpt")
    finally:
        Path("out/done").touch()


if __name__ == "__main__":
    Fabric(loggers=CSVLogger("out")).launch(main)
