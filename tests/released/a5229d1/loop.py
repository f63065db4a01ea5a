import torch


def run(guard, loader):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in loader:
        guard.begin_step(batch)
        optimizer.zero_grad()
        model(batch["x"].log()).square().mean().backward()
        optimizer.step()
    guard.close()
    return model
