"""A connection's gets and puts, and the memory that they use."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from vllm_kvpool.pool.memory import Mapping
from vllm_kvpool.pool.server.crew import Crew
from vllm_kvpool.pool.server.store import Beat, Store


class Staging:
    def __init__(self, store: Store, file: int, beat: Beat) -> None:
        self._store = store
        self._beat = beat
        self.memory = Mapping.adopt(file)
        self._threads = ThreadPoolExecutor(len(store.readers.clients))
        self._unfinished: deque[Future[list[bool]]] = deque()

    def start(self, crew: Crew, move: Callable[..., list[bool]], *arguments: object) -> None:
        earlier = list(self._unfinished)

        def transfer() -> list[bool]:
            for each in earlier:
                if each.done() or not crew.is_quick:
                    each.result()  # Nothing begins after a failure.
            return move(self.memory, self._beat, *arguments)

        self._unfinished.append(self._threads.submit(transfer))

    def finish(self) -> list[bool]:
        has_moved = self._unfinished[0].result()
        self._unfinished.popleft()
        return has_moved

    def close(self) -> None:
        """After the connection, so that a beat ends a long transfer."""
        self._threads.shutdown(cancel_futures=True)
        self._store.detach(self.memory)
        # After a failed transfer Mooncake may still write, at any later time.
        has_failed = any(not each.cancelled() and each.exception() for each in self._unfinished)
        self.memory.set_aside() if has_failed else self.memory.close()
