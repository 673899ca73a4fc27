"""Runs `async def` tests: on virtual time, or on a real loop when a fixture talks to real components.

A fixture that needs the loop returns an `Opener`, which is entered inside the test's own task.
"""

import asyncio
import inspect
import logging
import os
import signal
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from gpuplane.controllers.settings import ControllerSettings
from simulator.loop import run_virtually
from tests.support.cluster import Cluster
from tests.support.opener import Opener

pytest.register_assert_rewrite("tests.storage.lun.contract")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

# A test that waits for something that never comes fails after this long, instead of hanging.
VIRTUAL_LIMIT = 6 * 3600
REAL_LIMITS = {"guest": 900, "kubelet": 600, "storage": 300, "real": 300, "sockets": 180}
GUESTS = Path(__file__).resolve().parent / "guests"


def pytest_configure():
    # A script's `make test &` ignores Ctrl-C, and so would each program that a test interrupts.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)


def asks_for_guests(config):
    """By their mark or their folder. They take longer than CI has."""
    paths = (Path(config.invocation_params.dir, argument).resolve() for argument in config.args)
    return "guest" in config.option.markexpr or any(path.is_relative_to(GUESTS) for path in paths)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not asks_for_guests(config):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("guest")])
        items[:] = [item for item in items if not item.get_closest_marker("guest")]
    for item in items:
        # One worker runs all tests that share a cluster: a module's on a kubelet, else a folder's.
        if item.get_closest_marker("kubelet"):
            item.add_marker(pytest.mark.xdist_group(f"kubelet-{item.path.stem}"))
        elif item.get_closest_marker("real"):
            item.add_marker(pytest.mark.xdist_group(f"real-{item.path.parent.name}"))
        elif item.get_closest_marker("guest"):
            item.add_marker(pytest.mark.xdist_group("guests"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"under CI a skip is a failure: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    real = next((limit for mark, limit in REAL_LIMITS.items() if pyfuncitem.get_closest_marker(mark)), None)

    async def run():
        async with asyncio.timeout(real or VIRTUAL_LIMIT), AsyncExitStack() as stack:
            arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
            for name, value in arguments.items():
                if isinstance(value, Opener):
                    arguments[name] = await stack.enter_async_context(value.open())
            await test(**arguments)

    (asyncio.run if real else run_virtually)(run())
    return True


@pytest.fixture
def controller_settings():
    return ControllerSettings()


@pytest.fixture
def cluster(controller_settings, caplog):
    """A simulated cluster. The test fails if the checker objects at its end, or if anything logs an error."""
    yield Opener(lambda: Cluster.running(controller_settings))
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []
