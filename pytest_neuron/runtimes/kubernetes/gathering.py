"""Gets a node for every member of a group, or for none.

The scheduler places one pod at a time, so two groups could each get half of their cores. No member
runs before all have a node, which makes it cheap for one group to give its half back.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import random
import threading
import time
from collections.abc import Iterator, Sequence

from pytest_neuron.core.readiness import Failure, Reason
from pytest_neuron.core.runtime import Pending
from pytest_neuron.runtimes.kubernetes import seniority, troubles
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.deadlock import describe_deadlock, process_of
from pytest_neuron.runtimes.kubernetes.folders import SharedFolder
from pytest_neuron.runtimes.kubernetes.gate import add_gate, is_at_gate
from pytest_neuron.runtimes.kubernetes.launch import PodLaunch
from pytest_neuron.runtimes.kubernetes.pending import CREATING, WAITING_FOR_A_NODE, Wait
from pytest_neuron.runtimes.kubernetes.quota import is_held_back
from pytest_neuron.runtimes.kubernetes.watch import ROLE_LABEL, SERVER, PodState
from pytest_neuron.util.redaction import redact

LOOK_FOR_RIVALS_EVERY = 2.0
# A rival in another namespace can't be seen. So a part is given back anyway after once to twice
# this time, and after twice as long at each further try.
LONGEST_HOLD = 300.0
# Nor can a pod that a quota holds back. The hold outlasts the time in which a group that can never
# fit is refused.
_SHORTER_UNDER_A_QUOTA = 10
# For the scheduler to hand on what was given back.
SHORTEST_PAUSE = 3.0
# What the other leaves may be enough.
_LONGEST_PAUSE = 60.0


class CalledOff(Exception):
    """The group is being stopped."""


class MemberFailed(Exception):
    """One member will never get to its gate."""

    def __init__(self, tag: str, failure: Failure) -> None:
        self.tag = tag
        self.failure = failure


@contextlib.contextmanager
def _blaming(launch: PodLaunch) -> Iterator[None]:
    try:
        yield
    except Failure as its_own:
        raise MemberFailed(launch.tag, its_own) from None
    except ClusterError as error:
        failure = troubles.failure_after(error, "could not be started")
        raise MemberFailed(launch.tag, failure) from None


class Gathering:
    """The pods of one group, until each waits at its gate."""

    def __init__(
        self, cluster: Cluster, launches: Sequence[PodLaunch], folder: SharedFolder | None
    ) -> None:
        self._cluster = cluster
        self._folder = folder
        # Narrow ones would be spread over the nodes, and leave none with room for a wide one.
        self._launches = sorted(launches, key=_width_of, reverse=True)
        self._turn = f"{time.time_ns():020}-{cluster.owner}"
        self._process = ""
        self._deadline = time.monotonic() + cluster.settings.lease_timeout
        self._longest_hold = LONGEST_HOLD
        self._called_off = threading.Event()
        # The name of each member's pod, by its launch's tag.
        self.pods: dict[str, str] = {}
        self.pending = Pending(WAITING_FOR_A_NODE, "")

    def call_off(self) -> None:
        self._called_off.set()

    def _pause(self, seconds: float) -> None:
        if self._called_off.wait(seconds):
            raise CalledOff

    def run(self) -> dict[str, str]:
        """Returns each pod's address, by its launch's tag. Raises `MemberFailed` or `CalledOff`."""
        widest = self._launches[0]

        def on_wait(words: str) -> None:
            self.pending = Pending(CREATING, f"the pod for its folder: {words}")
            self._pause(0)

        with _blaming(widest):
            while not self._try_to_place():
                self._give_back()
                self._let_others_go_first()
            addresses = self._await_gates()
            if self._folder:
                self._folder.make(widest.creation_timeout, on_wait)
        return addresses

    def _try_to_place(self) -> bool:
        """False if the part that it holds must be given back."""
        hold = self._longest_hold * random.SystemRandom().uniform(1, 2)
        began = time.monotonic()
        if self._folder:
            self._folder.begin(self._launches[0].image.name, self._launches[0].devices.pool)
            self._await_the_folders_turn(self._folder)
        for _, alike in itertools.groupby(self._launches, _width_of):
            waits = {launch: self._create_pod(launch) for launch in alike}
            next_look = time.monotonic() + LOOK_FOR_RIVALS_EVERY
            while not self._have_nodes(waits):
                self._pause(0.05)
                now = time.monotonic()
                if now < next_look:
                    continue
                if now - began > self._limit_of(hold):
                    self._longest_hold *= 2
                    return False
                if self._holds_cores() and self._rival():
                    return False
                next_look = now + LOOK_FOR_RIVALS_EVERY
        return True

    def _await_the_folders_turn(self, folder: SharedFolder) -> None:
        """Or the members could take the last of a quota, and hold it while they wait for that."""
        wait = Wait(self._cluster.connection, self._cluster.settings.lease_timeout, 0)
        while (state := folder.state).is_expected:
            self.pending = wait.judge(state)
            self._pause(0.05)

    def _limit_of(self, hold: float) -> float:
        """For how long it may keep what it has now."""
        states = list(map(self._cluster.watch.state, self.pods.values()))
        held_back = list(filter(is_held_back, states))
        if held_back and (self._folder or len(held_back) < len(states)):
            return hold / _SHORTER_UNDER_A_QUOTA
        return hold if self._holds_cores() else math.inf

    def _create_pod(self, launch: PodLaunch) -> Wait:
        self._pause(0)
        with _blaming(launch):
            manifest = launch.build(redact)
            # As a script shows it, since nobody would open the gate of a pod that is run by hand.
            launch.manifest = copy.deepcopy(manifest)
            launch.facts["pod"] = manifest.name
            add_gate(manifest)
            manifest.pod["metadata"]["annotations"] |= {
                seniority.TURN: self._turn,
                seniority.MEMBERS: str(len(self._launches)),
            }
            manifest.submit(self._cluster)
        self.pods[launch.tag] = manifest.name
        self._process = process_of(self._state_of(launch))
        return self._wait_of(launch)

    def _wait_of(self, launch: PodLaunch) -> Wait:
        cluster = self._cluster
        name = self.pods[launch.tag]

        def find_deadlock() -> str | None:
            return describe_deadlock(name, cluster.watch.states(), launch.devices.pool)

        for_a_node = cluster.settings.lease_timeout
        return Wait(
            cluster.connection, for_a_node, launch.creation_timeout, find_deadlock, cluster.hope()
        )

    def _state_of(self, launch: PodLaunch) -> PodState:
        """Raises `Failure` if its pod has ended."""
        state = self._cluster.watch.state(self.pods[launch.tag])
        if state.has_ended:
            failure = self._cluster.exit_of(state).failure
            raise failure or Failure("ended before its start", Reason.NOT_STARTED)
        return state

    def _have_nodes(self, waits: dict[PodLaunch, Wait]) -> bool:
        all_have = True
        for launch, wait in waits.items():
            with _blaming(launch):
                state = self._state_of(launch)
                if state.node:
                    continue
                all_have = False
                self.pending = wait.judge(state)
                # A scheduler takes a moment, which even a limit of nothing must allow.
                if state.condition("PodScheduled"):
                    self._mind_the_deadline()
        return all_have

    def _mind_the_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            limit = self._cluster.settings.lease_timeout
            text = f"got no node together with the other members in {limit:g} s"
            raise troubles.failure_of("unschedulable", text, self.pending.words)

    def _holds_cores(self) -> bool:
        return any(self._cluster.watch.state(pod).node for pod in self.pods.values())

    def _rival(self) -> str | None:
        connection = self._cluster.connection
        try:
            servers = f"{ROLE_LABEL}={SERVER}"
            listed = connection.call(
                "GET", connection.path("pods"), patience=0, labelSelector=servers
            )
        except ClusterError:
            return None  # the next look may tell
        pods = [PodState(pod) for pod in listed["items"]]
        family = self._launches[0].devices.family
        return seniority.goes_before(self._turn, self._process, family, pods)

    def _give_back(self) -> None:
        cluster = self._cluster
        leftover = cluster.remove(list(self.pods.values()), cluster.settings.release_timeout)
        if leftover:
            raise ClusterError(leftover)
        self.pods.clear()
        if self._folder:
            self._folder.remove()

    def _let_others_go_first(self) -> None:
        until = time.monotonic() + _LONGEST_PAUSE
        self._pause(SHORTEST_PAUSE)
        while time.monotonic() < until and (rival := self._rival()):
            self.pending = Pending(WAITING_FOR_A_NODE, f"it has made way for pod {rival}")
            self._mind_the_deadline()
            self._pause(LOOK_FOR_RIVALS_EVERY)

    def _await_gates(self) -> dict[str, str]:
        """Wait for the images and volumes, and return the addresses."""
        waits = {launch: self._wait_of(launch) for launch in self._launches}
        addresses: dict[str, str] = {}
        while len(addresses) < len(waits):
            self._pause(0.05)
            for launch, wait in waits.items():
                with _blaming(launch):
                    state = self._state_of(launch)
                    if is_at_gate(state) and state.status.get("podIP"):
                        addresses[launch.tag] = state.status["podIP"]
                    else:
                        self.pending = wait.judge(state)
        return addresses


def _width_of(launch: PodLaunch) -> int:
    return len(launch.devices.cores_seen)
