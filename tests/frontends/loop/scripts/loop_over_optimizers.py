"""The innermost loop around backward and the update is one over optimizers."""

from kit import adam, loader, network, report

KIND = "nonfinite_forward"

nets = [network(), network()]
optimizers = [adam(net) for net in nets]
for x, y in loader():
    losses = [
        nets[0](x).square().mean(),
        (nets[1](x) - y.log()).square().mean(),  # origin
    ]
    for loss, optimizer in zip(losses, optimizers, strict=True):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
report(*nets)
