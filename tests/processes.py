"""New processes that have torch imported and have not used a device, which a fork of this process may have."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    ["pytest", "torch._dynamo", "tests.harness", "lightning_gradguard.frontends.lightning.guards"]
)


def _call(environment, function, arguments):
    os.environ.update(environment)
    return function(*arguments)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, SERVER) as pool:
        return pool.submit(_call, dict(os.environ), function, arguments).result()
