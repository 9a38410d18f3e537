"""Asks a node's driver, from probe pods, whether the cores of a pod that has gone are free.

A probe sees only the devices that it is given, and may have no say in which. So probes are added,
each keeping what it got, until they have seen the right cores or the node has no more.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from pytest_neuron.core.readiness import Failure
from pytest_neuron.core.values import Release, SourceReading
from pytest_neuron.errors import EngineError
from pytest_neuron.runtimes.kubernetes import troubles
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.grant import Grant
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest
from pytest_neuron.runtimes.kubernetes.mechanisms import Request, lacks_room
from pytest_neuron.runtimes.kubernetes.pending import TIME_FOR_A_DRIVER, Wait
from pytest_neuron.runtimes.kubernetes.quota import is_held_back
from pytest_neuron.runtimes.kubernetes.share import Share
from pytest_neuron.runtimes.kubernetes.watch import PodState

# However short the release timeout, a probe gets this long to start. A node may be refused a new
# claim for an instant, and then lets a minute or more pass before it asks again.
_TIME_TO_START = TIME_FOR_A_DRIVER
_TIME_TO_GO = 30.0
_PAUSE = 0.5
_PAUSE_FOR_ROOM = 3.0


def unverified(detail: str) -> Release:
    return Release("unverified", (SourceReading("probe", None, detail),))


class ReleaseCheck:
    """One check of one pod's cores."""

    def __init__(
        self, cluster: Cluster, image: str, share: Share, grant: Grant, on_wait: Callable[[], None]
    ) -> None:
        self._cluster = cluster
        self._image = image
        self._share = share
        self._grant = grant
        self._on_wait = on_wait
        # The physical cores that no probe has seen unmarked yet.
        self._unproven = grant.slots_of(grant.cores + grant.spare)
        self._probes: list[str] = []
        # Until then, a lack of room may be the doing of the pod that has gone.
        self._lag_ends = time.monotonic() + share.pool.mechanism.lag
        self._obstacle = "no probe was given its devices"

    def run(self, timeout: float) -> Release:
        deadline = time.monotonic() + timeout
        while True:
            try:
                release = self._probe_the_node(deadline)
            except EngineError as error:
                release = unverified(error.problem)
            finally:
                leftover = self._cluster.remove(self._probes, _TIME_TO_GO)
                self._probes = []
            if leftover and not (release and release.verdict == "held"):
                return unverified(f"a probe still has cores, since {leftover}")
            if release:
                return release
            if time.monotonic() + _PAUSE_FOR_ROOM >= deadline:
                return unverified(f"{self._unproven_cores} could not be seen: {self._obstacle}")
            time.sleep(_PAUSE_FOR_ROOM)

    @property
    def _unproven_cores(self) -> str:
        return f"{self._grant.name(self._unproven)} of {self._grant.node}"

    def _probe_the_node(self, deadline: float) -> Release | None:
        """Judge the release with a probe on the node. None if other pods have the cores for now."""
        assert self._share.request
        # The least amount that was refused, of any devices or of certain ones.
        too_much: dict[tuple[int, ...], int] = {}
        for request in self._share.pool.mechanism.probes(self._share.request, self._grant):
            if request.amount >= too_much.get(request.device_ids, math.inf):
                continue
            probe = self._start_probe(request)
            if probe is None:
                too_much[request.device_ids] = request.amount
                continue
            release = self._look(probe, request, deadline)
            if release:
                return release
        return None

    def _start_probe(self, request: Request) -> str | None:
        """Start a probe. None if the node has not so much free, or takes no pod of that size."""
        cluster = self._cluster
        manifest = PodManifest(cluster, "probe", self._image, self._share.pool)
        manifest.run(["sleep", "86400"])
        # The image is on the node, and another pod may have the template's volumes by now.
        manifest.container["imagePullPolicy"] = "IfNotPresent"
        manifest.drop_volumes()
        manifest.ask_for(request)
        manifest.pin_to(self._grant.node)
        manifest.submit(cluster)
        self._probes.append(manifest.name)

        state = self._await_start(manifest.name)
        if state.is_running:
            return manifest.name
        words = _why_not_running(state)
        if is_held_back(state):
            self._obstacle = f"no probe could be made: {words}"
        elif request.amount == 1:
            # Every node takes that size.
            if state.node or not lacks_room(words):
                raise EngineError(f"no probe could run on {self._grant.node}: {words}")
            self._obstacle = "another pod has them now"
        cluster.remove([manifest.name], _TIME_TO_GO)
        return None

    def _await_start(self, probe: str) -> PodState:
        """Wait until a probe runs, or has been refused."""
        watch = self._cluster.watch
        wait = Wait(self._cluster.connection, _TIME_TO_START, _TIME_TO_START)

        def is_settled(state: PodState) -> bool:
            return _is_settled(state) and bool(state.node or time.monotonic() >= self._lag_ends)

        while not watch.wait(probe, is_settled, 1):
            try:
                wait.judge(watch.state(probe))
            except Failure as failure:
                raise EngineError(f"pod {probe} {failure}: {failure.evidence}") from None
            self._on_wait()
        return watch.state(probe)

    def _look(self, probe: str, request: Request, deadline: float) -> Release | None:
        """Judge the release by what a probe sees. None if this one can't tell."""
        given = self._cluster.grant_of(probe)
        if given is None:
            raise EngineError(f"pod {probe} did not show which cores it was given")
        fault = self._cluster.driver.fault_in(given, request)
        if fault:
            # It would take a neighbour's cores for its own.
            raise EngineError(f"pod {probe} {fault}")
        while True:
            marks = self._cluster.marks(probe, given)
            if not self._cluster.trusts_marks(given):
                raise EngineError(
                    f"no core of {given.node} is marked, but marks have not been seen to work "
                    f"with its driver ({given.driver_version or 'of no known version'})"
                )
            self._unproven -= {slot for slot, is_marked in marks.items() if not is_marked}
            if not self._unproven:
                detail = f"pod {probe} saw {self._grant} {given.words.free}"
                return Release("free", (SourceReading("probe", False, detail),))
            # A mark on a core that is not the probe's may be another pod's, by right.
            stuck = self._unproven & given.slots_of()
            if not stuck:
                return None
            for server, theirs in self._cluster.live_servers(given.node):
                if stuck & theirs.slots_of():
                    raise EngineError(f"the cluster gave its cores to live pod {server} as well")
            if time.monotonic() >= deadline:
                detail = (
                    f"{given.name(stuck)} of {given.node} is still {given.words.held}, though "
                    f"the pod has gone and the cluster gave it to pod {probe} as free"
                )
                return Release("held", (SourceReading("probe", True, detail),))
            self._on_wait()
            time.sleep(_PAUSE)


def _is_settled(state: PodState) -> bool:
    scheduled = state.condition("PodScheduled") or {}
    is_refused = scheduled.get("status") == "False" or troubles.why_it_cannot_start(state)
    return state.is_running or state.has_ended or bool(is_refused)


def _why_not_running(state: PodState) -> str:
    if not state.node:
        return troubles.words_of(state.condition("PodScheduled") or {})
    container = state.container("waiting") or state.container("terminated") or {}
    return troubles.words_of(state.status) or troubles.words_of(container)
