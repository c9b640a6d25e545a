"""The `tcav_regression` fixture. pytest imports this at every start, so it imports nothing heavy."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from lightning_tcav.results.result import TCAVResult


@pytest.fixture
def tcav_regression(request: pytest.FixtureRequest) -> Callable[..., None]:
    """`tcav_regression(result)` checks a result against the baseline stored for this test.

    It is built on pytest-regressions: the first run stores the baseline and fails, and `--force-regen`
    replaces it. It takes `basename=` to share a baseline among tests, and `compare`'s `max_change=`.
    """
    from lightning_tcav.errors import TCAVError
    from lightning_tcav.testing import assert_no_regression

    if not request.config.pluginmanager.hasplugin("regressions"):
        pytest.fail("tcav_regression needs pytest-regressions. Install it: pip install pytest-regressions")
    files = request.getfixturevalue("file_regression")

    def check(result: "TCAVResult", *, basename: str | None = None, max_change: float | None = None) -> None:
        __tracebackhide__ = True

        def judge(obtained: Path, stored: Path) -> None:
            __tracebackhide__ = True
            try:
                assert_no_regression(stored, obtained, max_change=max_change)
            except TCAVError as error:  # Only a failed assertion lets `--force-regen` store a new baseline.
                raise AssertionError(str(error)) from None

        if result.missing:
            raise AssertionError(repr(result))
        with tempfile.TemporaryDirectory() as folder:
            result.tables_only().save(path := Path(folder) / "result.json")
            files.check(path.read_bytes(), binary=True, extension=".json", basename=basename, check_fn=judge)

    return check
