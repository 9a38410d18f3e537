"""TorchServe's management API: which models it has, and the state of their workers."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from pytest_neuron.core.readiness import Failure
from pytest_neuron.errors import NeuronError
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.client import PROBE_TIMEOUT, Client, Reply
from pytest_neuron.probes.evidence import Reading, Source, common_value
from pytest_neuron.probes.replies.text import excerpt

_PAGE_SIZE = 100
_MOST_MODELS = 10_000


class NoAnswer(NeuronError):
    """The API did not give the reply that was asked for. It may do so later."""


@dataclass(frozen=True)
class Worker:
    """One worker process. Every state but a finished load shows as UNLOADING."""

    id: str
    status: str
    pid: int | None


@dataclass(frozen=True)
class Version:
    """One version of a model, as the server describes it."""

    name: str
    version: str
    batch_size: int | None
    min_workers: int
    workers: tuple[Worker, ...]

    @property
    def ready_workers(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.status == "READY"]


class ManagementAPI:
    """Asks one server. If it wants tokens, they are read from its key file."""

    def __init__(self, client: Client, inference: Client, access: ServerAccess) -> None:
        self._client = client
        self._inference = inference
        self._access = access

    def models(self) -> dict[str, str]:
        """Each model's name, and where its default version was loaded from."""
        models: dict[str, str] = {}
        path = "/models"
        for _ in range(_MOST_MODELS // _PAGE_SIZE):
            reply = self._ask(path)
            try:
                page = reply.json()
                for entry in page["models"]:
                    models[entry["modelName"]] = str(entry.get("modelUrl") or "")
            except (KeyError, TypeError):
                raise NoAnswer(reply.describe(path)) from None
            if not page.get("nextPageToken"):
                return models
            path = f"/models?{urlencode({'next_page_token': page['nextPageToken']})}"
        raise NoAnswer(f"GET /models lists more than {_MOST_MODELS} models")

    def default_version(self, name: str) -> Version:
        """The version that answers /predictions/NAME."""
        return self._describe(f"/models/{quote(name)}")[0]

    def versions(self, name: str) -> list[Version]:
        return self._describe(f"/models/{quote(name)}/all")

    def register(
        self, name: str, url: str, batch_size: int | None, workers: int | None, timeout: float
    ) -> None:
        """Returns once the archive is unpacked, before any worker has loaded."""
        query: dict[str, object] = {"url": url, "model_name": name, "synchronous": "false"}
        if batch_size:
            query["batch_size"] = batch_size
        if workers:
            query["initial_workers"] = workers
        reply = self._ask(f"/models?{urlencode(query)}", timeout, "POST")
        if reply.status in (200, 202):
            return
        said = excerpt(reply.text, 300)
        cause = "model-not-found" if reply.status == 404 else ""
        raise Failure(f"did not register {url}: {said}", cause=cause, evidence=said)

    def scale(self, name: str, workers: int) -> None:
        self._ask(f"/models/{quote(name)}?min_worker={workers}&synchronous=false", method="PUT")

    def _describe(self, path: str) -> list[Version]:
        reply = self._ask(path)
        try:
            versions = [_version_of(entry) for entry in reply.json()]
        except (KeyError, TypeError, AttributeError):
            versions = []
        if not versions:
            raise NoAnswer(reply.describe(path))
        return versions

    def _ask(self, path: str, timeout: float = PROBE_TIMEOUT, method: str = "GET") -> Reply:
        reply = self._client.probe(path, timeout, method)
        if wants_a_token(reply) and self._read_keys():
            reply = self._client.probe(path, timeout, method)
        return reply

    def _read_keys(self) -> bool:
        try:
            keys = json.loads(self._access.workload.read_file("key_file.json") or b"")
            for client, name in ((self._inference, "inference"), (self._client, "management")):
                key = keys[name]["key"]
                self._access.log.redact.add(key)
                client.headers["Authorization"] = f"Bearer {key}"
        except (ValueError, KeyError, TypeError):
            return False
        return True


def wants_a_token(reply: Reply) -> bool:
    return reply.status == 400 and "InvalidKeyException" in reply.text


def _version_of(entry: dict[str, Any]) -> Version:
    workers = [
        Worker(str(worker["id"]), str(worker["status"]), worker.get("pid"))
        for worker in entry.get("workers") or ()
    ]
    return Version(
        name=entry["modelName"],
        version=str(entry.get("modelVersion")),
        batch_size=entry.get("batchSize"),
        min_workers=entry.get("minWorkers") or 0,
        workers=tuple(workers),
    )


def settings_source(versions: Callable[[], list[Version]]) -> Source:
    """Reads the batch size and the workers from the versions that answer predictions.

    The banner's `Default workers per model` won't do, since a model's own setting overrides it.
    """
    where = "the model's description in the management API, while a worker is ready"
    return Source(where, ("batch_size", "workers"), lambda: _settings(versions()), changes=True)


def _settings(versions: list[Version]) -> Reading:
    if not versions:
        return {}
    sizes: dict[str, int | None] = {}
    workers: dict[str, int | None] = {}
    size_proofs = []
    worker_proofs = []
    for version in versions:
        request = f"GET /models/{version.name}"
        # Without a worker the size is only what was asked for.
        sizes[version.name] = version.batch_size if version.ready_workers else None
        size_proofs.append(f'{request}: "batchSize": {version.batch_size}')
        workers[version.name] = len(version.ready_workers)
        states = ", ".join(f"{worker.id} {worker.status}" for worker in version.workers)
        worker_proofs.append(f"{request}: workers {states or 'none'}")
    return {
        "batch_size": (common_value(sizes), "; ".join(size_proofs)),
        "workers": (common_value(workers), "; ".join(worker_proofs)),
    }
