import torch

weight = torch.zeros(3, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.01)
for step in range(600):
    loss = ((weight - 1 - torch.tensor(step * 2.39).sin() / 10) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(optimizer.param_groups[0]["lr"], loss.item())
