"""An empty Job that owns all that one process makes in the cluster.

It runs no pod. A heartbeat keeps moving its deadline. When the heartbeat stops, the cluster itself
ends the Job, and removes it with all that it owns.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from http import HTTPStatus

from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection, Object
from pytest_neuron.runtimes.kubernetes.retries import LITTLE_PATIENCE
from pytest_neuron.runtimes.kubernetes.template import Template

# How long the Job outlasts a heartbeat. Its pods' grace of 30 s comes on top.
CREDIT = 90
_BEATS_IN_A_CREDIT = 6
_TO_SUIT_A_POLICY = (
    "That Job runs nothing, and copies --neuron-kube-template. Make the template suit the "
    "cluster, and give it an allowed image."
)

logger = logging.getLogger(__name__)


class Anchor:
    """Made when it is first needed."""

    def __init__(self, connection: Connection, labels: dict[str, str], template: Template) -> None:
        self._template = template
        # The latest image that a spec named.
        self.spec_image: str | None = None
        self._connection = connection
        self._labels = labels
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._owner: Object | None = None

    @property
    def image(self) -> str:
        """One for a pod that never runs, which a policy on registries judges all the same."""
        return self._template.image or self.spec_image or "none"

    def reference(self) -> Object:
        """Its entry for an object's `ownerReferences`."""
        with self._lock:
            if self._closed.is_set():
                raise ClusterError("the run is ending")
            if self._owner is None:
                self._owner = self._create()
            return self._owner

    def _create(self) -> Object:
        began = time.time()
        name = f"pytest-neuron-{os.urandom(6).hex()}"
        job = {
            "metadata": {"name": name, "labels": self._labels},
            "spec": {
                "parallelism": 0,
                "completions": 1,
                "activeDeadlineSeconds": CREDIT,
                "ttlSecondsAfterFinished": 0,
                "template": self._pod_that_never_runs(),
            },
        }
        try:
            made = self._connection.create("jobs", job) or self._extend(name, began)
        except ClusterError as error:
            if error.way_out or error.is_passing:
                raise
            raise ClusterError(error.problem, _TO_SUIT_A_POLICY, error.status) from None
        threading.Thread(target=self._beat, args=(name, began), daemon=True).start()
        uid = made["metadata"]["uid"]
        return {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}

    def _pod_that_never_runs(self) -> Object:
        pod = self._template.pod()
        pod["spec"]["restartPolicy"] = "Never"
        pod["spec"]["containers"][0]["image"] = self.image
        return {"metadata": pod["metadata"], "spec": pod["spec"]}

    def _extend(self, name: str, began: float) -> Object:
        """Move the deadline, and return the Job."""
        change = {"spec": {"activeDeadlineSeconds": round(time.time() - began) + CREDIT}}
        path = self._connection.path("jobs", name)
        return self._connection.call("PATCH", path, change, CREDIT / _BEATS_IN_A_CREDIT)

    def _beat(self, name: str, began: float) -> None:
        while not self._closed.wait(CREDIT / _BEATS_IN_A_CREDIT):
            try:
                self._extend(name, began)
            except ClusterError as error:
                logger.warning("the run's heartbeat failed: %s", error)
                if error.status == HTTPStatus.NOT_FOUND:
                    # This machine slept, or was cut off. Later pods get a new owner.
                    self._owner = None
                    return

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            owner = self._owner
            self._owner = None
        if owner:
            path = self._connection.path("jobs", owner["name"])
            # If this fails, the deadline does the same.
            with contextlib.suppress(ClusterError):
                self._connection.call(
                    "DELETE", path, None, LITTLE_PATIENCE, propagationPolicy="Background"
                )
