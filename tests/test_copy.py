"""The copy kernel and the stored format, on the GPU if there is one."""

import ctypes
import hashlib
import mmap
import struct
from functools import partial

import numpy as np
import pytest
import torch

from tests.support import pools
from tests.support.caches import Shape
from tests.support.checkpoints import DEVICE, prompt
from tests.support.modes import both_modes
from vllm_kvpool.device import Stage, open_device
from vllm_kvpool.jobs import Span
from vllm_kvpool.worker import PageLayout
from vllm_kvpool.worker.chunk_format import ChunkFormat

BLOCKS, BLOCK = 8, 16
MASK = 2**64 - 1
pytestmark = pytest.mark.usefixtures("eager_dma")


def documented_object(key, layers):
    """The format as docs/architecture.md gives it, written out the slow way."""
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")
    trailer, position = b"", 0
    for layer in layers:
        total = 0
        for (word,) in struct.iter_unpack("<Q", layer):
            word ^= (seed + position * 0x9E3779B97F4A7C15) & MASK
            word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
            word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
            total, position = total + (word ^ word >> 31), position + 1
        trailer += struct.pack("<Q", total & MASK)
    payload = b"".join(layers)
    trailer += struct.pack("<QII", len(payload), len(layers), 0) + b"KVPOOL\x01\x00"
    return payload + bytes(-len(payload + trailer) % 4096) + trailer


class Copier:
    """One chunk of two blocks, whose layers have pages of the given sizes."""

    def __init__(self, *page_bytes, way="beside the model"):
        self.way = way
        self.layers = [
            torch.randint(256, (BLOCKS, 1, 1, size), dtype=torch.uint8, device=DEVICE)
            for size in page_bytes
        ]
        layout = PageLayout.from_tensors(dict(enumerate(self.layers)), BLOCKS, BLOCK)
        self.format = ChunkFormat(layout, 2 * BLOCK)
        self.object = mmap.mmap(-1, self.format.object_bytes)
        self.object[:] = b"\xaa" * len(self.object)
        self.slots = self.format.addresses(
            ctypes.addressof(ctypes.c_char.from_buffer(self.object)), [0]
        )
        self.device = open_device(DEVICE)
        # In two ranges, as a segment is pinned in slabs.
        address, size = int(self.slots[0]), len(self.object)
        self.ranges = (
            {address: 4096, address + 4096: size - 4096} if size > 4096 else {address: size}
        )

    def __enter__(self):
        assert all(self.device.pin(*each) for each in self.ranges.items())
        return self

    def __exit__(self, *_):
        for address in self.ranges:
            self.device.unpin(address)

    def _blocks(self, key, block_ids, start=0):
        return self.format.blocks([Span(0, start, 2 * BLOCK, [key], block_ids[start // BLOCK :])])

    def _copy(self, copy, *arguments):
        stream = self.device.stream(1)  # Its tables have to grow.
        pools.wait_until(partial(self.device.has_reached, self.device.mark()))
        return stream.start(copy, *arguments)()

    def save(self, key, block_ids):
        copy = self.format.plan_save([key], self.slots, self._blocks(key, block_ids))
        self.format.seal(self.slots, self._copy(copy))

    def load(self, key, block_ids, start=0):
        trailers, blocks = (
            self.format.read_trailers(self.slots),
            self._blocks(key, block_ids, start),
        )
        copy = self.format.plan_load([key], self.slots, blocks, trailers.sums)
        layers, markers = range(len(self.layers) * (self.way == "in stages")), []
        stages = [Stage(slice(layer, layer + 1), markers.append) for layer in layers]
        sums = self._copy(copy, self.way == "alone", stages)
        assert len(markers) == len(stages) and all(map(self.device.has_reached, markers))
        return self.format.verify(trailers, sums).item()


each_way = pytest.mark.parametrize("way", ["beside the model", "alone", "in stages"])


@pytest.mark.parametrize(
    "page_bytes", [(16,), (8192, 48, 4112), (65536 + 16, 131072), (262144, 4096, 131088)]
)
@each_way
def test_an_object_has_the_documented_bytes_and_loads_back(page_bytes, way):
    with Copier(*page_bytes, way=way) as copier:
        copier.save("key", [5, 2])
        layers = [layer[[5, 2]].cpu().numpy().tobytes() for layer in copier.layers]
        assert copier.object[:] == documented_object("key", layers)
        expected = [layer[[0, 2, 2, 3, 4, 5, 6, 5]] for layer in copier.layers]
        assert copier.load("key", [7, 1])
        assert all(map(torch.equal, copier.layers, expected))


@pytest.mark.parametrize("page_bytes", [4096, 262144])
def test_blocks_outside_the_span_are_checked_but_not_written(page_bytes):
    with Copier(page_bytes, way="alone") as copier:
        copier.save("key", [5, 2])
        expected = copier.layers[0][[0, 2, 2, 3, 4, 5, 6, 7]]
        assert copier.load("key", [7, 1], start=BLOCK)
        assert torch.equal(copier.layers[0], expected)
        copier.object[0] ^= 1
        assert not copier.load("key", [7, 1], start=BLOCK)
        copier.object[0] ^= 1
        copier.object[2 * page_bytes - 1] ^= 1
        assert not copier.load("key", [7, 1], start=BLOCK)


@each_way
@pytest.mark.parametrize("page_bytes", [4096, 262144])
def test_a_layer_that_fails_its_checksum_is_zeroed_and_no_other_page(page_bytes, way):
    with Copier(page_bytes, page_bytes, way=way) as copier:
        copier.save("key", [5, 2])
        expected = [copier.layers[0][[0, 2, 2, 3, 4, 5, 6, 5]], copier.layers[1].clone()]
        expected[1][[7, 1]] = 0
        copier.object[3 * page_bytes] ^= 1
        assert not copier.load("key", [7, 1])
        assert all(map(torch.equal, copier.layers, expected))


def test_the_checksum_sees_flips_swaps_and_another_key():
    with Copier(1024, 1024) as copier:
        copier.save("key", [1, 2])
        good = np.frombuffer(copier.object[:], np.uint64)
        assert copier.load("key", [3, 4]) and not copier.load("other", [3, 4])
        damaged = []
        for bit in range(64):  # In pairs, which a linear checksum can miss.
            damaged.append(good.copy())
            damaged[-1][[bit, 200]] ^= np.uint64(1 << bit)
        for words in (1, 128, 256):  # Neighbouring words, pages and layers.
            damaged.append(np.r_[good[words : 2 * words], good[:words], good[2 * words :]])
        for words in damaged:
            copier.object[:] = words.tobytes()
            assert not copier.load("key", [3, 4])


# On CUDA the kernel moves pages of 8 KiB, and the copy engines can load those of 256 KiB.
both_page_sizes = pytest.mark.parametrize("heads", [2, 64], ids=["small-pages", "large-pages"])


@both_page_sizes
@pytest.mark.parametrize("read_in_place", [True, False], ids=["in-place", "get"])
def test_a_long_prompt_crosses_batches_and_slabs(make_rig, monkeypatch, heads, read_in_place):
    monkeypatch.setattr("vllm_kvpool.worker.pinned._SLAB_BYTES", 1 << 20)
    monkeypatch.setattr("vllm_kvpool.worker.chunk_format.STAGING_BYTES", heads << 16)
    make_rig(shape=Shape(heads=heads)).run(prompt(960))
    assert (
        make_rig(shape=Shape(heads=heads), read_in_place=read_in_place).run(prompt(960)).computed
        == 32
    )


def queue_long_kernel():
    torch.cuda._sleep(1_000_000_000)  # About half a second.


@pytest.mark.gpu
@each_way
def test_the_kernel_runs_only_as_a_graph(way):
    """Plain launches on a second stream would slow the model's own graphs."""
    with Copier(4096, 256 << 10, way=way) as copier:
        stream = copier.device.stream(1)
        copier.device.stream = lambda _: stream
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            copier.save("key", [5, 2])
            assert copier.load("key", [1, 3])
    calls = [event.name for event in profile.events()]
    assert any("_copy_runs" in name for name in calls)
    assert not [name for name in calls if "LaunchKernel" in name]


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [True, False], ids=["with-event", "control-without"])
def test_a_save_waits_for_a_kv_write_queued_behind_a_long_kernel(make_rig, waits):
    rig = make_rig(role="kv_producer")
    forward = rig._forward

    def late_forward(*arguments):
        sampled = forward(*arguments)
        final = [view.clone() for view in rig.kv.values()]
        for view in rig.kv.values():
            view.zero_()
        torch.cuda.synchronize()
        queue_long_kernel()
        for view, values in zip(rig.kv.values(), final, strict=True):
            view.copy_(values)
        return sampled

    rig._forward = late_forward
    if not waits:
        rig.runner._device.has_reached = lambda marker: True
    rig.step_until(rig.add(prompt(300)).request.is_finished)
    assert not torch.cuda.current_stream().query(), "the step waited for the device"
    rig.finish()
    if waits:
        assert make_rig().run(prompt(300)).computed == 300 - 256
    else:
        with pytest.raises(AssertionError, match="wrong KV"):
            make_rig().run(prompt(300))


@pytest.mark.gpu
@both_modes
def test_a_load_waits_for_earlier_writes_to_its_blocks(make_rig, monkeypatch, load_async):
    monkeypatch.setattr("vllm_kvpool.scheduler.lookup._WAIT_SECONDS_PER_STEP", 0.5)
    make_rig().run(prompt(300))
    rig = make_rig(load_async=load_async)
    queue_long_kernel()
    for view in rig.kv.values():
        view.zero_()
    assert rig.run(prompt(300)).computed == 300 - 256


@pytest.mark.gpu
def test_a_load_does_not_wait_for_the_forward_pass_beside_it(make_rig):
    make_rig().run(prompt(300))
    rig = make_rig()

    def run_long_forward_once():
        if rig.plans[-1][0]:
            queue_long_kernel()

    rig.before_forward = run_long_forward_once
    rig.add(prompt(300))
    rig.step_until(lambda: rig.totals["loaded_tokens"])
    assert not torch.cuda.current_stream().query()
    rig.finish()
