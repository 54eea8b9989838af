"""Runs a test with asynchronous and with synchronous loads."""

import pytest

both_modes = pytest.mark.parametrize("load_async", [True, False], ids=["async", "sync"])
