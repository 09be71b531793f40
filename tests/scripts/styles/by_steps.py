"""Rates set by hand, accumulation, GradScaler, fused AdamW; it validates, saves and resumes."""

import math
import sys
from pathlib import Path

import torch

rate, steps, warm_up = float(sys.argv[1]), 60, 10
torch.manual_seed(0)
x = torch.randn(512, 8)
y = x[:, :4].mul(x[:, 4:]).sum(1, keepdim=True)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
scaler, first = torch.amp.GradScaler("cpu", growth_interval=3), 0
Path("out").mkdir(exist_ok=True)
if Path("out/checkpoint.pt").exists():
    saved = torch.load("out/checkpoint.pt")
    model.load_state_dict(saved["model"])
    first = saved["step"] + 1
for step in range(first, steps):
    decay = (1 + math.cos(math.pi * max(0, step - warm_up) / (steps - warm_up))) / 2
    for group in optimizer.param_groups:
        group["lr"] = rate * min(1, (step + 1) / warm_up) * decay
    if step % 20 == 0:
        torch.save({"model": model.state_dict(), "step": step}, "out/checkpoint.pt")
        with torch.no_grad(), Path("log.txt").open("a") as log:
            print(f"val {(model(x) - y).square().mean():.5f}", file=log)
    whole = 0.0
    for _ in range(2):
        rows = torch.randint(len(x), (16,))
        loss = (model(x[rows]) - y[rows]).square().mean() / 2
        scaler.scale(loss).backward()
        whole += loss.item()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print("loss", whole)
