"""A closure that is made before the loop reads the loop's targets, and counts with `nonlocal`."""

import torch

from kit import loader, network, report

KIND = "nonfinite_forward"


def main():
    model, calls = network(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def closure():
        nonlocal calls
        calls += 1
        optimizer.zero_grad()
        loss = (model(x) - y.log()).square().mean()  # origin
        loss.backward()
        return loss

    for x, y in loader():
        optimizer.step(closure)
    print(calls)
    report(model)


main()
