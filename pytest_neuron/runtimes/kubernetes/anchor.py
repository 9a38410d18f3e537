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
from dataclasses import dataclass
from http import HTTPStatus

from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection, Object
from pytest_neuron.runtimes.kubernetes.retries import LITTLE_PATIENCE
from pytest_neuron.runtimes.kubernetes.template import Template

# How long the Job outlasts a heartbeat. Its pods' grace of 30 s comes on top.
CREDIT = 90
_BEATS_IN_A_CREDIT = 6
# The cluster counts whole seconds.
_ROUNDING = 2
_TO_SUIT_A_POLICY = (
    "That Job runs nothing, and copies --neuron-kube-template. Make the template suit the "
    "cluster, and give it an allowed image."
)

logger = logging.getLogger(__name__)


@dataclass
class _Job:
    """Times are the wall clock's, which goes on while this machine sleeps."""

    name: str
    began: float
    renewed_at: float
    uid: str = ""
    is_gone: bool = False
    # What has stopped the heartbeats since it was renewed.
    obstacle: ClusterError | None = None

    @property
    def has_lapsed(self) -> bool:
        return time.time() - self.renewed_at > CREDIT - _ROUNDING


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
        # The last is the one in use.
        self._jobs: list[_Job] = []

    @property
    def image(self) -> str:
        """One for a pod that never runs, which a policy on registries judges all the same."""
        return self._template.image or self.spec_image or "none"

    def reference(self) -> Object:
        """Its entry for an object's `ownerReferences`."""
        with self._lock:
            if self._closed.is_set():
                raise ClusterError("the run is ending")
            if not self._has_a_job():
                self._jobs.append(self._create())
            job = self._jobs[-1]
            return {"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": job.uid}

    def _has_a_job(self) -> bool:
        if not self._jobs:
            return False
        job = self._jobs[-1]
        if job.has_lapsed and not job.is_gone:
            self._renew(job)
        return not job.is_gone

    def lapse_of(self, uid: str) -> ClusterError | None:
        """Why this Job got no heartbeat in time, if it did not."""
        for job in self._jobs:
            if job.uid == uid and job.has_lapsed:
                return job.obstacle or ClusterError("this machine slept, or its process was paused")
        return None

    def _create(self) -> _Job:
        now = time.time()
        job = _Job(f"pytest-neuron-{os.urandom(6).hex()}", began=now, renewed_at=now)
        body = {
            "metadata": {"name": job.name, "labels": self._labels},
            "spec": {
                "parallelism": 0,
                "completions": 1,
                "activeDeadlineSeconds": CREDIT,
                "ttlSecondsAfterFinished": 0,
                "template": self._pod_that_never_runs(),
            },
        }
        try:
            made = self._connection.create("jobs", body) or self._extend(job)
        except ClusterError as error:
            if error.way_out or error.is_passing:
                raise
            raise ClusterError(error.problem, _TO_SUIT_A_POLICY, error.status) from None
        job.uid = made["metadata"]["uid"]
        threading.Thread(target=self._beat, args=(job,), daemon=True).start()
        return job

    def _pod_that_never_runs(self) -> Object:
        pod = self._template.pod()
        pod["spec"]["restartPolicy"] = "Never"
        pod["spec"]["containers"][0]["image"] = self.image
        return {"metadata": pod["metadata"], "spec": pod["spec"]}

    def _extend(self, job: _Job) -> Object:
        """Move the deadline, and return the Job."""
        now = time.time()
        change = {"spec": {"activeDeadlineSeconds": round(now - job.began) + CREDIT}}
        path = self._connection.path("jobs", job.name)
        extended = self._connection.call("PATCH", path, change, CREDIT / _BEATS_IN_A_CREDIT)
        job.renewed_at = now
        job.obstacle = None
        return extended

    def _renew(self, job: _Job) -> None:
        try:
            self._extend(job)
        except ClusterError as error:
            logger.warning("the run's heartbeat failed: %s", error)
            if error.status == HTTPStatus.NOT_FOUND:
                job.is_gone = True
            else:
                job.obstacle = error

    def _beat(self, job: _Job) -> None:
        while not (job.is_gone or self._closed.wait(CREDIT / _BEATS_IN_A_CREDIT)):
            self._renew(job)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            jobs = [job for job in self._jobs if not job.is_gone]
        for job in jobs:
            job.is_gone = True
            path = self._connection.path("jobs", job.name)
            # If this fails, the deadline does the same.
            with contextlib.suppress(ClusterError):
                self._connection.call(
                    "DELETE", path, None, LITTLE_PATIENCE, propagationPolicy="Background"
                )
