"""The loop is in a method, and uses `super()` and private names."""

from kit import adam, loader, network, report

KIND = "nonfinite_forward"


class Base:
    def scale(self):
        return 0.5


class Solver(Base):
    def __init__(self):
        self.__model = network()
        self.__optimizer = adam(self.__model)

    def fit(self):
        __weight = 2.0
        for x, y in loader():
            loss = super().scale() * __weight * (self.__model(x) - y.log()).square().mean()  # origin
            self.__optimizer.zero_grad()
            loss.backward()
            self.__optimizer.step()
        return self.__model


report(Solver().fit())
