"""Leases on a cluster. They only count: the scheduler gives out the cores, pod by pod."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence

from pytest_neuron.core.allocator import Portion
from pytest_neuron.core.devices import Devices, Environment
from pytest_neuron.core.events import Reporter
from pytest_neuron.core.values import Constraints, Need, Release, Settlement, worst
from pytest_neuron.errors import InputError, LeaseError, hide_expected
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.discovery import find_mechanism
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.runtimes.kubernetes.portion import PodPortion
from pytest_neuron.runtimes.kubernetes.release import unverified
from pytest_neuron.runtimes.kubernetes.room import Room
from pytest_neuron.runtimes.kubernetes.runtime import KubernetesRuntime
from pytest_neuron.runtimes.kubernetes.share import Share
from pytest_neuron.util.ranges import count

__tracebackhide__ = hide_expected

_numbers = itertools.count(1)


class ClusterLeases:
    """One process's leases on a cluster."""

    def __init__(
        self, cluster: Cluster, reporter: Reporter, on_simulation: Callable[[], None]
    ) -> None:
        """`on_simulation` is called when a pod has shown that its cores were a stand-in's."""
        self.cluster = cluster
        self.reporter = reporter
        self.runtime = KubernetesRuntime(cluster, reporter.progress)
        self.room = Room(cluster.run)
        self._on_simulation = on_simulation
        self._open: list[ClusterAllocation] = []

    def allocate(
        self,
        needs: Sequence[Need],
        constraints: Constraints,
        label: str,
        wait: bool,
        on_queued: Callable[[], None],
    ) -> list[ClusterAllocation]:
        asked_at = time.time()
        find_mechanism(self.cluster)
        pool = self.cluster.nodes.choose(needs, constraints.families)
        made = [ClusterAllocation(self, need, pool, label, constraints.real) for need in needs]
        on_queued()
        together = [*self._open, *made]
        if len(together) > 1:
            cores = sum(allocation.footprint for allocation in together)
            if not self.make_room(pool, cores, wait):
                return []
        for allocation in made:
            allocation.waited = time.time() - asked_at
        self._open += made
        return made

    def make_room(self, pool: Pool, cores: int, wait: bool = True) -> bool:
        """Reserve cores for a test that may have several pods, before it starts the first."""
        what = f"room for {count(cores, pool.accelerator.core)} in several pods"
        # One who holds cores waits in the scheduler, where a deadlock can be seen.
        holds_cores = any(allocation.holds_cores for allocation in self._open)
        must_have_room = wait and not holds_cores
        timeout = self.cluster.settings.lease_timeout if must_have_room else 0

        def on_wait() -> None:
            self.reporter.progress(f"waiting for {what}: other workers have it")

        has_room = self.room.reserve(pool, cores, timeout, on_wait)
        if must_have_room and not has_room:
            raise LeaseError(
                f"other workers left no {what} in {timeout:g} s; raise --neuron-lease-timeout"
            )
        return has_room or wait

    def forget(self, allocation: ClusterAllocation) -> None:
        self._open = [other for other in self._open if other is not allocation]
        if any(grant.is_simulated for grant in list(self.cluster.grants.values())):
            self._on_simulation()
        if not self._open:
            self.room.leave()

    def close(self) -> None:
        self.room.leave()
        self.runtime.close()
        self.cluster.close()


class ClusterAllocation:
    """The most cores that a test's pods may have at once."""

    def __init__(
        self, leases: ClusterLeases, need: Need, pool: Pool, taker: str, must_be_real: bool
    ) -> None:
        self.id = f"{leases.cluster.owner}.{next(_numbers)}"
        self.devices: Devices = Share.of(need, pool, taker)
        self.width = pool.width(need)
        self.footprint = pool.footprint(need)
        self.environment: Environment = {}
        self.waited = 0.0
        self.open_to_the_test = False
        self.verdict: str | None = None
        self._leases = leases
        self._lnc = need.lnc
        self._pool = pool
        self._taker = taker
        self._must_be_real = must_be_real
        self._portions: list[PodPortion] = []

    @property
    def holds_cores(self) -> bool:
        return any(portion.pod and _has_cores(portion) for portion in self._portions)

    def new_tag(self) -> str:
        return f"{self.id}.{next(_numbers)}"

    def portion(
        self, need: Need, holder: str, in_container: bool, preferred: Sequence[Portion] = ()
    ) -> PodPortion:
        leases = self._leases
        need = dataclasses.replace(need, lnc=need.lnc or self._lnc)
        leases.cluster.nodes.choose([need], self._pool.names)
        width = self._pool.at_core_size(need.lnc).width(need)
        wanted = width + sum(len(one.share.cores_seen) for one in self._portions if _has_cores(one))
        if wanted > self.width:
            accelerator = self._pool.accelerator
            raise InputError(
                f"{holder} needs {need.describe(accelerator)}, and this test's lease of "
                f"{count(self.width, accelerator.core)} has "
                f"not so many left; stop what runs there, or ask for more with "
                f"@pytest.mark.neuron(cores={wanted})"
            )
        if width < self.width and not need.earlier:
            leases.make_room(self._pool, self.footprint)
        portion = PodPortion(
            self.new_tag(),
            holder,
            Share.of(need, self._pool, self._taker, self._must_be_real),
            leases.cluster,
            leases.runtime.pods,
            leases.reporter.progress,
        )
        self._portions.append(portion)
        return portion

    def withdraw(self, portion: Portion) -> None:
        self._portions = [other for other in self._portions if other is not portion]

    def lend_to_container(self) -> Devices:
        raise InputError("neuron_container needs this machine's cores, and a cluster has them")

    def await_free(self, timeout: float) -> Release:
        return unverified("only a pod's own cores can be checked")

    def begin_closing(self) -> None:
        """Do nothing, since it has no nested run."""

    def close(self, leftover: str | None) -> list[Settlement]:
        settlements = [_settlement_of(portion) for portion in reversed(self._portions)]
        self.verdict = worst(one.release.verdict for one in settlements)
        self._leases.forget(self)
        return settlements

    def abandon(self) -> None:
        self._leases.forget(self)


def _settlement_of(portion: PodPortion) -> Settlement:
    release = portion.release
    assert release
    where = str(portion.grant or portion.devices)
    text = f"{portion.holder} on {where}"
    if release.verdict == "held":
        held = release.describe_held(portion.holder, where)
        noun = portion.devices.accelerator.core
        text = f"{held}\nThe cluster goes on giving these {noun}s out: cordon the node."
    return Settlement(portion.tag, release, text)


def _has_cores(portion: PodPortion) -> bool:
    """One that is stopping has none: the next pod waits for its cores."""
    if portion.pod:
        return not (portion.pod.is_stopping or portion.pod.has_ended)
    return portion.release is None
