"""Two optimizers with their own rates, and a loss that is raised by `backward(-1)`."""

import sys

import torch

rate = float(sys.argv[1])
torch.manual_seed(0)
generator, critic = torch.nn.Linear(4, 2), torch.nn.Linear(2, 1)
for_critic = torch.optim.RMSprop(critic.parameters(), rate)
for_generator = torch.optim.Adam(generator.parameters(), rate / 4)
generators_loss = 0.0
for _ in range(60):
    fake = generator(torch.randn(16, 4))
    for_critic.zero_grad()
    on_real = critic(torch.randn(16, 2) + 3).tanh().mean()
    on_real.backward(torch.tensor(-1.0))
    on_fake = critic(fake.detach()).tanh().mean()
    on_fake.backward()
    for_critic.step()
    print("loss", generators_loss + on_fake.item() - on_real.item())
    for_generator.zero_grad()
    loss = -critic(fake).tanh().mean()
    loss.backward()
    for_generator.step()
    generators_loss = loss.item()
