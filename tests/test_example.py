import os
import re
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import pools

EXAMPLE = Path(__file__).parents[1] / "examples/disaggregated_prefill/run.py"


def test_the_example_loads_the_prompt_and_stops_all_it_started():
    marker = uuid.uuid4().hex
    environment = os.environ | {"EXAMPLE_MARKER": marker, "SPT_NOENV": "1"}
    output = subprocess.check_output([sys.executable, EXAMPLE], env=environment, text=True)
    loaded, total = map(int, re.search(r"from the pool: +(\d+) of (\d+)", output).groups())
    assert total > 1000 and loaded == total - 1
    assert re.search(r"Text matches: +yes", output)

    def survivors():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("EXAMPLE_MARKER") == marker:
                    yield process

    pools.wait_until(lambda: not list(survivors()), seconds=5)
