"""How chunks are named: the engine's identity, and the token database."""

from vllm_kvpool.keys.token_database import Chunk, ChunkedTokenDatabase, Tail

__all__ = ["Chunk", "ChunkedTokenDatabase", "Tail"]
