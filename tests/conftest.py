import os
import re
import signal
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# A background job starts with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def corpus():
    """The folder of real files."""
    if not os.environ.get("PREP_CORPUS"):
        pytest.skip("PREP_CORPUS is not set")
    return Path(os.environ["PREP_CORPUS"]).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)  # This must see the tests before -k and -m deselect any.
def pytest_collection_modifyitems(config, items):
    """Fail a run of the whole suite when pytest passes over a file of tests, which it does in silence."""
    asked = {(config.invocation_params.dir / argument).resolve() for argument in config.args}
    narrowed = any(config.getoption(option, None) for option in ("ignore", "ignore_glob", "lf"))
    if narrowed or not asked & {TESTS.resolve(), TESTS.resolve().parent}:
        return
    for file in sorted(set(TESTS.rglob("*.py")) - {item.path for item in items}):
        if file.name.startswith("test_") or re.search(rb"^(def test_|class Test)", file.read_bytes(), re.M):
            # An exception here would crash a worker of xdist, whereas a report reaches the summary.
            name = file.relative_to(TESTS.parent).as_posix()
            message = f"no test was collected from {name}: check its name, and norecursedirs"
            config.hook.pytest_collectreport(report=pytest.CollectReport(name, "failed", message, []))
