import gc
import logging
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support import pools
from tests.support.checkpoints import HAS_GPU, save_llama


def pytest_collection_finish():
    gc.freeze()  # As vLLM does. A full collection with it imported outlasts a lookup's deadline.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("two_devices") and torch.cuda.device_count() == 1:
        pytest.skip("needs a second CUDA device, or vLLM's CPU build")


@pytest.fixture(scope="session")
def model(tmp_path_factory) -> Path:
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def pool_dir(tmp_path, monkeypatch):
    """Each test has a local pool of its own, stopped afterwards."""
    directory = tmp_path / "pool"
    monkeypatch.setenv("KVPOOL_DIR", str(directory))
    yield directory
    pools.stop_all(tmp_path)


@pytest.fixture
def make_rig(request, model, pool_dir, monkeypatch):
    from tests.support.rig import Rig

    # A busy machine must not turn a test of something else into one of a time-out.
    if not request.node.get_closest_marker("real_deadlines"):
        monkeypatch.setattr("vllm_kvpool.scheduler.lookup._DEADLINE_SECONDS", 30)
        monkeypatch.setattr("vllm_kvpool.worker.loader._SLACK_SECONDS", 30)
        monkeypatch.setattr("vllm_kvpool.pool.client.SILENCE_SECONDS", 30)
    # Some tests have dozens of workers.
    monkeypatch.setattr("vllm_kvpool.worker.chunk_format.STAGING_BYTES", 16 << 20)
    rigs = []

    def make(model=model, **options):
        rigs.append(Rig(model, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture
def eager_dma(monkeypatch):
    """The copy engines otherwise take no part in a load of one batch."""

    def gains(has_several_stages, model_is_idle, link_is_busy):
        return has_several_stages or model_is_idle

    if HAS_GPU:
        monkeypatch.setattr("vllm_kvpool.device.cuda._gains_from_dma", gains)


@pytest.fixture
def hold():
    """Stall a loader's or saver's thread for the length of a `with` block."""

    @contextmanager
    def hold(mover):
        held, released = threading.Event(), threading.Event()
        mover.lane.submit(lambda: (held.set(), released.wait()))
        held.wait()
        try:
            yield
        finally:
            released.set()

    return hold


@pytest.fixture
def log():
    """Our lines, each once. A filter, since vLLM drops our handlers when it configures logging."""
    seen = SimpleNamespace(text="")

    def capture(record):
        seen.text += f"{record.getMessage()}\n"
        return True

    logger = logging.getLogger("vllm.kvpool")
    logger.addFilter(capture)
    yield seen
    logger.removeFilter(capture)
