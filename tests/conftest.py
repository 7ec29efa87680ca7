import os
import uuid

import pytest
import uvloop
from hypothesis import settings

pytest_plugins = [
    "tests.support.backend",
    "tests.support.linked",
    "tests.support.overload",
    "tests.support.proxy",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _state_outside_the_home(tmp_path_factory):
    """This covers the gateways that fixtures of a wider scope than one test start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _state_of_its_own(_state_outside_the_home):
    """A later test may be given the same port, and so the same default data folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", os.path.join(os.environ["XDG_STATE_HOME"], uuid.uuid4().hex))
        yield


def pytest_asyncio_loop_factories(config, item):
    """The relay writes straight to transports, so it is tested on the loop that it runs on."""
    return {"uvloop": uvloop.new_event_loop}


def _fail_a_skip_in_ci(report):
    """CI has every outside program, so a skip there would hide a test that never runs."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"No test may be skipped when CI is set. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))
