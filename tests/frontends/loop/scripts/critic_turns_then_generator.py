"""A critic takes three turns in an inner loop; the fault is in the generator's update after them."""

import torch

from kit import DEVICE, adam, loader, network, report

KIND = "nonfinite_forward"

generator, critic = network(4), network()
g_optimizer, c_optimizer = adam(generator), adam(critic)
for x, y in loader():
    for _ in range(3):
        c_optimizer.zero_grad()
        (critic(generator(torch.randn(8, 4, device=DEVICE)).detach()).mean() - critic(x).mean()).backward()
        c_optimizer.step()
    g_optimizer.zero_grad()
    loss = -(critic(generator(torch.randn(8, 4, device=DEVICE))) / y).mean()  # origin
    loss.backward()
    g_optimizer.step()
report(generator, critic)
