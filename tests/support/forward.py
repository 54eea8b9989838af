"""The rig's stand-in forward pass.

It writes KV that is a function of the weights, the salt and the whole prefix, and checks all the
KV that it reads. Wrong KV spoils the new KV and the token, as it would in a model.
"""

import itertools
import zlib

import torch

from tests.support.checkpoints import DEVICE

SAMPLED_TOKEN = 7
_PRIME = 32749


class Forward:
    def __init__(self, kv, weights):
        self.weights = weights
        self._layers = [view.view(torch.int16) for view in kv.values()]
        _, heads, self._block_size, width = self._layers[0].shape
        within_token = torch.arange(heads * width).view(heads, width)
        self._patterns = torch.stack([within_token + 999 * i for i in range(len(kv))])[:, None]
        self._writes = []
        self._withheld = []

    def __call__(self, request, table, count):
        end = request.num_computed_tokens
        start = end - count
        tokens = [*request.all_token_ids, *[SAMPLED_TOKEN] * 2][:end]
        seed = zlib.crc32(repr((self.weights, request.cache_salt)).encode())
        states = itertools.accumulate(tokens, lambda s, t: (s * 31 + t) % _PRIME, initial=seed)
        states = torch.tensor(list(states)[1:])[:, None, None]
        expected = (states + self._patterns).short().to(DEVICE)
        positions = torch.arange(end, device=DEVICE)
        blocks = torch.tensor(table, device=DEVICE)[positions // self._block_size]
        slots = positions % self._block_size
        read, written = (blocks[:start], slots[:start]), (blocks[start:], slots[start:])
        found = torch.stack([words[read[0], :, read[1]] for words in self._layers])
        is_wrong = not torch.equal(found, expected[:, :start])
        self._writes.append((*written, expected[:, start:] + is_wrong))
        self._write(*self._writes[-1])
        return [SAMPLED_TOKEN + is_wrong] if end >= request.num_tokens else []

    def _write(self, blocks, slots, values):
        for words, layer_values in zip(self._layers, values, strict=True):
            words[blocks, :, slots] = layer_values

    def begin_step(self):
        self.catch_up()
        self._writes = []

    def withhold(self):
        """Take back this step's writes until `catch_up`, as if they were queued on a GPU."""
        self._withheld = self._writes
        for blocks, slots, values in self._writes:
            self._write(blocks, slots, torch.zeros_like(values))

    def catch_up(self):
        writes, self._withheld = self._withheld, []
        for write in writes:
            self._write(*write)
