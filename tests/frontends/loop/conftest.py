import pytest

from tests.harness import DEVICE


@pytest.fixture(autouse=True)
def on_a_cpu():
    if DEVICE != "cpu":
        pytest.skip("the programs are forked, which a process that has used a GPU cannot be")
