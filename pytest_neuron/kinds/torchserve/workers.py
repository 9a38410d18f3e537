"""What TorchServe's log says of its workers. A slow one and a crashing one have the same status."""

from __future__ import annotations

import re
from collections import Counter

_EVENT = re.compile(
    r"(?P<banner>Torchserve version: )|Retry worker: (?P<failed>[0-9]{1,5}) in "
    r"|W-(?P<worker>[0-9]{1,5})-\S{1,200} (?:"
    # SageMaker mode hides the first of these signs of a load.
    r"(?P<loaded>State change \w+ -> WORKER_MODEL_LOADED|TS_METRICS - WorkerLoadTime"
    r"|MODEL_METRICS - Predi)"
    r"|MODEL_LOG - (?P<listening>Listening on port)"
    r"|MODEL_LOG - model_name: (?P<model>[^,\n]{1,200}), batchSize: (?P<size>[0-9]{1,9})"
    r"|\S{1,200} - (?P<replied>Backend response time))"
)
# A search for these finds a worker's loads and failures, and no line of a request.
PHRASES = ("Torchserve version", "Retry worker", "WorkerLoadTime", "Listening on port", "batchSize")


class WorkerHistory:
    """The workers of one server, by their ports."""

    def __init__(self) -> None:
        # Whether the server's own start was read, so that no worker is unknown.
        self.is_from_the_start = False
        self.seen: set[str] = set()
        self.loaded: set[str] = set()
        # Those that have begun a load, or will retry one, and have not reported back.
        self.loading: set[str] = set()
        # It is printed before each attempt, so it is no proof of a load.
        self.batch_size: int | None = None
        self.batch_size_line = ""
        # Each worker's failed loads since it was last ready.
        self._failures: Counter[str] = Counter()

    def read(self, lines: str) -> None:
        for event in _EVENT.finditer(lines):
            if event["banner"]:
                self._note_start()
                continue
            worker = event["failed"] or event["worker"]
            self.seen.add(worker)
            if event["failed"]:
                self._note_failure(worker)
            elif event["loaded"]:
                self.note_loaded(worker)
            elif event["listening"]:
                self.loading.add(worker)
            elif event["replied"]:
                self.loading.discard(worker)
            else:
                self.batch_size = int(event["size"])
                self.batch_size_line = event[0]

    def _note_start(self) -> None:
        """Forget the loads, since a restarted container has loaded nothing."""
        self.is_from_the_start = True
        self.loaded.clear()

    def note_loaded(self, worker: str) -> None:
        self.loaded.add(worker)
        self.loading.discard(worker)
        self._failures[worker] = 0

    def _note_failure(self, worker: str) -> None:
        self.loading.add(worker)
        if worker in self.loaded:
            self.loaded.remove(worker)  # this was its death, and no failed load
        else:
            self._failures[worker] += 1

    def crash_loop(self) -> str | None:
        """Says which worker has failed to load twice, and has not loaded since."""
        for worker, failures in list(self._failures.items()):
            if failures >= 2:
                return f"is in a crash loop: worker {worker} failed to load twice"
        return None
