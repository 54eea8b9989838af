"""A sample of a Mooncake-format trace, as requests."""

import gzip
from pathlib import Path
from typing import Annotated

import msgspec

from benchmarks.serving.scale import ENGINES, LONGEST_PROMPT, Scale
from benchmarks.serving.traffic import ANSWER_TOKENS, Load, Request, completion

_BLOCK_TOKENS = 512


class _Line(msgspec.Struct):
    timestamp: float
    input_length: Annotated[int, msgspec.Meta(gt=0)]
    output_length: int
    hash_ids: Annotated[list[int], msgspec.Meta(min_length=1)]

    @property
    def conversation(self) -> int:
        """The second block's id, since the first is a system prompt that all share."""
        return self.hash_ids[:2][-1]


def _read(path: Path) -> list[_Line]:
    data = path.read_bytes()
    lines = gzip.decompress(data) if path.suffix == ".gz" else data
    return msgspec.json.Decoder(_Line).decode_lines(lines)


def _prompt(line: _Line, scale: Scale) -> list[int]:
    blocks = (scale.text(_BLOCK_TOKENS, f"trace/{each}") for each in line.hash_ids)
    return [token for block in blocks for token in block][: scale.tokens(line.input_length)]


def _reusable_share(lines: list[_Line]) -> float:
    seen, reusable = set[int](), 0
    for line in lines:
        reusable += min(line.input_length, len(seen.intersection(line.hash_ids)) * _BLOCK_TOKENS)
        seen.update(line.hash_ids)
    return reusable / sum(line.input_length for line in lines)


def replay(path: Path, scale: Scale, one_in: int, seconds: float, sticky: bool) -> tuple[Load, str]:
    """Returns the load, and a statement of the sample."""
    whole = sorted(_read(path), key=lambda line: line.timestamp)
    # By conversation: the first N requests, or every Nth, would have almost nothing to reuse.
    lines = [
        line
        for line in whole
        if line.conversation % one_in == 0 and line.input_length <= LONGEST_PROMPT
    ]
    if not lines:
        raise ValueError("its sample is empty")
    first, span = lines[0].timestamp, lines[-1].timestamp - lines[0].timestamp
    requests = [
        Request(
            completion(_prompt(line, scale), max(1, min(line.output_length, ANSWER_TOKENS))),
            (line.conversation // one_in if sticky else place) % ENGINES,
            line.conversation,
            (line.timestamp - first) / (span or 1) * seconds,
        )
        for place, line in enumerate(lines)
    ]
    statement = (
        f"{len(lines)} of the {len(whole):,} requests in {path.name}: those of one conversation "
        f"in {one_in} that have at most {LONGEST_PROMPT:,} tokens. Their {span / 1000:,.0f} s are "
        f"replayed in {seconds:g} s. An unlimited cache would serve "
        f"{_reusable_share(lines):.1%} of their tokens."
    )
    return Load("trace", None, [requests]), statement
