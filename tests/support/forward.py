"""The rig's stand-in forward pass.

It writes KV that is a function of the weights, the salt and the whole prefix, and checks all the
KV that it reads. Wrong KV on any worker spoils the new KV on all, and the token, as in a model.
"""

import itertools
import zlib

import torch

from tests.support.caches import BLOCK, LOCAL_CHUNK, WINDOW
from tests.support.checkpoints import DEVICE

SAMPLED_TOKEN = 7
_PRIME = 32749


class Layer:
    """One layer on one worker. Values depend on the head, not on which rank has it."""

    def __init__(self, view, index, group, shape, place):
        self.words, self.group, self.kind = view.view(torch.int16), group, shape.layers[index]
        _, heads, self._slots, width = self.words.shape
        self._pattern = torch.arange(heads * width).view(heads, width) + 999 * index
        self._pattern += shape.first_head(place) * width
        self._splits = BLOCK // (shape.kernel_block or BLOCK)
        self._ranks = shape.context_ranks
        self._rank = place.tensor_rank % self._ranks

    def reads_and_writes(self, states, table, start):
        """For each, the blocks, the slots and the values."""
        end = len(states)
        if self.kind == "state":
            positions = torch.tensor([start - 1, end - 1][start == 0 :])
            blocks, slots = positions // BLOCK, 0 * positions
        else:
            reach = {"full": start, "chunked": start % LOCAL_CHUNK}.get(self.kind, WINDOW - 1)
            positions = torch.arange(max(0, start - reach), end)
            positions = positions[positions % self._ranks == self._rank]
            blocks = positions // (self._slots * self._ranks)
            slots = positions // self._ranks % self._slots
        values = (states[positions, None, None] + self._pattern).short()
        blocks = table[blocks // self._splits] * self._splits + blocks % self._splits
        found = [each.to(DEVICE) for each in (blocks, slots, values)]
        old = int((positions < start).sum())
        return [each[:old] for each in found], [each[old:] for each in found]


class Forward:
    def __init__(self, layers, weights):
        self.weights = weights
        self.before_layer = lambda layer: None
        self._layers = layers
        self._writes = []
        self._withheld = []

    def __call__(self, request, tables, count):
        end = request.num_computed_tokens
        tokens = [*request.all_token_ids, *[SAMPLED_TOKEN] * 4][:end]
        seed = zlib.crc32(repr((self.weights, request.cache_salt)).encode())
        states = itertools.accumulate(tokens, lambda s, t: (s * 31 + t) % _PRIME, initial=seed)
        states, tables = torch.tensor(list(states)[1:]), [torch.tensor(each) for each in tables]
        is_wrong, writes = False, []
        for layer in self._layers:
            (blocks, slots, values), write = layer.reads_and_writes(
                states, tables[layer.group], end - count
            )
            if layer.kind != "state":
                _write(layer.words, *write)  # As vLLM does, before the layer waits for its load.
                self.before_layer(layer)
            is_wrong |= not torch.equal(layer.words[blocks, :, slots], values)
            writes.append((layer.words, *write))
        for words, blocks, slots, values in writes:
            self._writes.append((words, blocks, slots, values + is_wrong))
            _write(*self._writes[-1])
        return [SAMPLED_TOKEN + is_wrong] if end >= request.num_tokens else []

    def begin_step(self):
        self.catch_up()
        self._writes = []

    def withhold(self):
        """Take back this step's writes until `catch_up`, as if they were queued on a GPU."""
        self._withheld = self._writes
        for words, blocks, slots, _ in self._writes:
            _write(words, blocks, slots, 0)

    def catch_up(self):
        writes, self._withheld = self._withheld, []
        for write in writes:
            _write(*write)


def _write(words, blocks, slots, values):
    words[blocks, :, slots] = values
