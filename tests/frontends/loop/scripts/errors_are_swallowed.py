"""The body catches every `RuntimeError`, as loops do that expect to run out of memory."""

from kit import adam, loader, network, report

KIND = "nonfinite_forward"

model = network()
optimizer = adam(model)
for index, (x, y) in enumerate(loader()):
    try:
        optimizer.zero_grad()
        (model(x) - y.log()).square().mean().backward()  # origin
        optimizer.step()
    except RuntimeError:
        continue
    finally:
        last = index
else:
    report(model)
