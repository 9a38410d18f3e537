"""One pod's part of a lease, and what the node's driver shows on it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from pytest_neuron.core.runtime import Workload
from pytest_neuron.core.values import Observation, Placement, Release, Sighting, SourceReading
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.grant import Grant
from pytest_neuron.runtimes.kubernetes.release import ReleaseCheck, unverified
from pytest_neuron.runtimes.kubernetes.share import Share
from pytest_neuron.runtimes.kubernetes.workload import Pod

_UNKNOWN = "the pod did not show which cores it was given"


class PodPortion:
    """A `Portion` whose cores are known only once its pod runs."""

    def __init__(
        self,
        tag: str,
        holder: str,
        share: Share,
        cluster: Cluster,
        pods: dict[str, Pod],
        progress: Callable[[str], None],
    ) -> None:
        """`pods` will have its pod, under its tag."""
        self.tag = tag
        self.holder = holder
        self.share = share
        self.history: list[tuple[str, float]] = []
        self.release: Release | None = None
        # It has no strays: nothing shows whose pod is on another core of its devices.
        self.sighting = Sighting()
        self._cluster = cluster
        self._pods = pods
        self._progress = progress
        self._first_look: threading.Thread | None = None
        self._has_loaded = False

    @property
    def pod(self) -> Pod | None:
        return self._pods.get(self.tag)

    @property
    def grant(self) -> Grant | None:
        return self.pod.grant if self.pod else None

    @property
    def devices(self) -> Share:
        return self.share.given(self.grant)

    on_the_host = devices

    def calibrate(self, loaded: bool = False) -> None:
        self._has_loaded |= loaded

    def glance(self, workload: Workload, pinned: int | None) -> None:
        """Look at its cores. That starts a Python in the pod, so the first look is not awaited."""
        if not self._has_loaded:
            return
        if self._first_look is None:
            look = threading.Thread(target=self.observe, args=(workload, pinned), daemon=True)
            look.start()
            self._first_look = look
            return
        self._first_look.join()
        # Some servers take their cores only at the first request.
        if self.sighting.took_its_cores is False:
            self.observe(workload, pinned)

    def note_processes(self, workload: Workload) -> None:
        """Note nothing, since a pod's pids mean nothing to the driver."""

    def observe(self, workload: Workload, pinned: int | None) -> Placement:
        grant = self.grant
        if self.pod is None or grant is None:
            return Placement(Observation(None, _UNKNOWN), Observation(None, _UNKNOWN))
        try:
            marks = self._cluster.marks(self.pod.name, grant)
        except EngineError as error:
            return Placement(Observation(None, error.problem), Observation(None, error.problem))
        if not self._cluster.trusts_marks(grant):
            why = "no core is marked, but marks have not been seen to work with this driver"
            return Placement(Observation(None, why), Observation(None, why))
        marked = {slot for slot, is_marked in marks.items() if is_marked}
        own = grant.slots_of(grant.cores[:pinned])
        if own <= marked or not self.pod.is_stopping:
            seen = self.sighting
            taken = max(seen.cores_taken or 0, math.ceil(len(own & marked) / grant.lnc))
            self.sighting = Sighting(seen.took_its_cores or own <= marked, taken)
        on_its_cores = Observation(True, f"the driver has {grant.words.taken} {grant.name(own)}")
        if own - marked:
            on_its_cores = Observation(
                False, f"the driver has not {grant.words.taken} {grant.name(own - marked)}"
            )
        return Placement(on_its_cores, self._judge_the_others(grant, marked - grant.slots_of()))

    def _judge_the_others(self, grant: Grant, marked: set[int]) -> Observation:
        for _, theirs in self._cluster.live_servers(grant.node) if marked else ():
            marked = marked - theirs.slots_of()
        if marked:
            return Observation(
                None, f"{grant.name(marked)} is marked, by it or by a stranger's pod"
            )
        return Observation(True, grant.words.alone)

    def describe_fault(self) -> None:
        """The node's device plugin minds their health."""

    def list_devices(self, fresh: bool) -> None:
        """The tool is on the node, out of reach."""

    def describe_holder(self) -> str | None:
        """Say who has the cores, for a pod that found them taken."""
        grant = self.grant
        if self.pod is None or grant is None:
            return f"{_UNKNOWN}, so a leak can't be told from a core that was given out twice"
        for name, theirs in self._cluster.live_servers(grant.node):
            if name != self.pod.name and theirs.slots_of() & grant.slots_of():
                return f"the cluster gave it {grant}, and live pod {name} has {theirs}"
        text = f"the cluster gave it {grant}, which no live pod of this run has"
        for name, theirs in reversed(list(self._cluster.grants.items())):
            is_server = any(pod.name == name for pod in self._pods.values())
            overlaps = theirs.node == grant.node and theirs.slots_of() & grant.slots_of()
            if is_server and overlaps and name != self.pod.name:
                return f"{text}; pod {name} had it last, and has ended: that points to a leak"
        return text

    def await_free(self, timeout: float, leftover: str | None) -> Release:
        if leftover:
            self.release = Release("held", (SourceReading("stop", True, leftover),))
        else:
            self.release = self._check(timeout)
        return self.release

    def _check(self, timeout: float) -> Release:
        pod = self.pod
        if pod is None and self.tag in self._cluster.doubts:
            return unverified(f"the cluster did not say {self._cluster.doubts[self.tag]}")
        if pod and pod.doubt:
            return unverified(f"the cluster did not say whether the pod has gone: {pod.doubt}")
        if pod is None or not pod.has_run:
            return Release("free", (SourceReading("pod", False, "its container never ran"),))
        grant = pod.grant
        if grant is None:
            return unverified(_UNKNOWN)
        for other in self._pods.values():
            theirs = other.grant
            # This process is here, so its own pod would not end while it waited.
            is_neighbour = theirs and theirs.node == grant.node and other.state.is_running
            if theirs and is_neighbour and theirs.slots_of() & grant.slots_of():
                return unverified(f"pod {other.name} has {grant} now")

        def on_wait() -> None:
            self._progress(f"{self.holder}: a probe is checking {grant}")

        launch = pod.launch
        check = ReleaseCheck(self._cluster, launch.image.name, launch.devices, grant, on_wait)
        return check.run(timeout)
