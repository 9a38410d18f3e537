"""TorchServe in a SageMaker endpoint, which is InService even while its workers crash."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pytest_neuron.core.launch import Launch
from pytest_neuron.core.readiness import Failure, NotReady, Obstacle
from pytest_neuron.errors import NoEvidence, hide_expected
from pytest_neuron.kinds.hosted.kind import HostedKind
from pytest_neuron.kinds.torchserve.attached import is_folder
from pytest_neuron.kinds.torchserve.fields import TorchServeFields
from pytest_neuron.kinds.torchserve.predictions import PredictionClient
from pytest_neuron.kinds.torchserve.sagemaker import MODEL_FOLDER, set_variables
from pytest_neuron.kinds.torchserve.workers import PHRASES, WorkerHistory
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.evidence import Reading, Source, common_value
from pytest_neuron.probes.hosting import INVOCATIONS, Hosting

__tracebackhide__ = hide_expected

# What the toolkit calls whichever model the endpoint has.
_ANY_MODEL = ("model", MODEL_FOLDER)
_SETTINGS = ("batch_size", "workers")


class HostedTorchServe(HostedKind[TorchServeFields]):
    """Tests an endpoint. Only /invocations can be called, so all other facts are from the log."""

    flavor = "sagemaker"
    model = "model"

    def __init__(self, spec: TorchServeFields, launch: Launch, access: ServerAccess) -> None:
        super().__init__(spec, launch, access)
        # By instance, since each has workers of the same numbers.
        self._workers: dict[str, WorkerHistory] = defaultdict(WorkerHistory)
        self.model_client = PredictionClient(self.client, lambda: INVOCATIONS, _need_a_request)

    def configure(self) -> None:
        super().configure()
        set_variables(self.spec, self.launch)

    def failure_in(self, lines: str) -> Failure | None:
        workers = self._workers[self.log.origin]
        workers.read(lines)
        crash_loop = workers.crash_loop()
        if crash_loop:
            return Failure(f"{crash_loop} on {self.log.origin}")
        return None

    def _ready_in_service(self, hosting: Hosting) -> NotReady | None:
        if self.log.unavailable:
            return None
        with self.log.paused():
            return self._await_workers(hosting)

    def _await_workers(self, hosting: Hosting) -> NotReady | None:
        """Say which load the log still lacks, but not for long: an invocation is the proof."""
        loaded = 0
        for instance in hosting.instances:
            workers = self._workers[instance]
            if workers.loading:
                text = f"worker {min(workers.loading)} on {instance} is still loading"
                return NotReady(text, Obstacle.WORKERS_MISSING)
            if workers.loaded and workers.loaded == workers.seen:
                loaded += 1
        if hosting.log_may_lag and loaded < max(hosting.instance_count, 1):
            return NotReady(self.log.lag or "its log shows no load yet", Obstacle.WORKERS_MISSING)
        return None

    def other_model(self) -> str | None:
        wanted = str(self.spec.model).rstrip("/")
        # A hosted model that the URL names stands for any of the spec's but another in S3.
        if wanted in _ANY_MODEL or (self._address.models and not wanted.startswith("s3://")):
            return self._other_than_the_url_s()
        if is_folder(self.spec):
            raise self._cannot_compare(wanted)
        return self._other_than_the_url_s() or self._other_than([wanted], "the spec's")

    def sources(self) -> list[Source]:
        recent = "the workers' loads in the last hour of the log"
        whole = "the workers' loads in the whole log of each instance"
        return [
            Source(recent, _SETTINGS, lambda: self._settings(self._followed), changes=True),
            # The search of an old endpoint's log is slow, so only an assertion makes it.
            Source(
                whole,
                _SETTINGS,
                lambda: self._settings(self._searched),
                changes=True,
                intrusive=True,
            ),
        ]

    def _followed(self, instance: str) -> WorkerHistory:
        self.log.check_whole()
        workers = self._workers[instance]
        if not workers.is_from_the_start:
            raise NoEvidence(f"{instance} started earlier")
        return workers

    def _searched(self, instance: str) -> WorkerHistory:
        workers = WorkerHistory()
        workers.read(self._hosted.search_log(instance, PHRASES))
        if not workers.is_from_the_start:
            raise NoEvidence(f"the start of {instance} is not in it")
        return workers

    def _settings(self, workers_of: Callable[[str], WorkerHistory]) -> Reading:
        sizes: dict[str, int | None] = {}
        counts: dict[str, int | None] = {}
        size_proofs = []
        count_proofs = []
        for instance in self._look_at_every_instance().instances:
            workers = workers_of(instance)
            with self.log.paused():
                if not workers.loaded or workers.loaded != workers.seen:
                    raise NoEvidence(f"not every worker on {instance} has logged a finished load")
                sizes[instance] = workers.batch_size
                size_proofs.append(f"{instance}: {workers.batch_size_line}")
                counts[instance] = len(workers.loaded)
                count_proofs.append(f"{instance}: {', '.join(sorted(workers.loaded))} loaded")
        return {
            "batch_size": (common_value(sizes), "; ".join(size_proofs)),
            "workers": (common_value(counts), "; ".join(count_proofs)),
        }

    def measure_batch_size(self, **request: Any) -> tuple[int, str]:
        raise NoEvidence("batches aren't measured on SageMaker; assert_batch_size reads the log")


def _need_a_request() -> None:
    raise NoEvidence(
        "an endpoint is InService even while its workers crash. Give assert_loaded a request "
        "that the model answers, as json= or data="
    )
