"""One lease: its division among servers, and the verdict on it at its end."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_neuron.core.allocator import Portion
from pytest_neuron.core.devices import Devices
from pytest_neuron.core.events import LeaseEnded, Reporter
from pytest_neuron.core.runtime import Sweep
from pytest_neuron.core.values import Need, Process, Release, Settlement, SourceReading, worst
from pytest_neuron.errors import InputError, LeaseError, Unsuitable, hide_expected
from pytest_neuron.hardware.inventory import Span, Want
from pytest_neuron.hardware.monitor import IsOurs, Monitor
from pytest_neuron.hardware.protocol import Driver, Taken
from pytest_neuron.leasing import timeline
from pytest_neuron.leasing.children import started_by_tests
from pytest_neuron.leasing.client import LedgerClient, block_for
from pytest_neuron.leasing.host import LocalHost, lease_for_children, nested_dir
from pytest_neuron.leasing.placement import fit
from pytest_neuron.leasing.portion import LocalPortion
from pytest_neuron.leasing.recovery import end_nested_run
from pytest_neuron.leasing.state import Block, Owner
from pytest_neuron.util import procs
from pytest_neuron.util.ranges import bits, count, format_ids, union
from pytest_neuron.util.tags import LEASE_VARIABLE
from pytest_neuron.util.waiting import backoff

__tracebackhide__ = hide_expected

_numbers = itertools.count(1)


@dataclass(frozen=True)
class Leaseholder:
    """What all the allocations of one process share."""

    host: LocalHost
    client: LedgerClient
    reporter: Reporter
    sweep: Sweep
    release_timeout: float


@dataclass(frozen=True)
class Judgement:
    """Whether one holder, a server or the test itself, let go of its cores."""

    holder: str
    monitor: Monitor
    release: Release
    # The tag of what still runs, for a later sweep. None if only the driver holds the cores.
    still_running: str | None = None

    @property
    def is_held(self) -> bool:
        return self.release.verdict == "held"


class LocalAllocation:
    """An `Allocation` from this host's ledger."""

    def __init__(
        self,
        holder: Leaseholder,
        id: str,
        span: Span,
        label: str,
        asked_at: float,
        within: LocalAllocation | None = None,
    ) -> None:
        """`within` is a lease that outlives this allocation, and lends it the cores."""
        self.id = id
        self.span = span
        self.label = label
        self.open_to_the_test = True
        self.verdict: str | None = None
        self._host = holder.host
        self._client = holder.client
        self._driver = holder.client.driver
        self._reporter = holder.reporter
        self._sweep = holder.sweep
        self._release_timeout = holder.release_timeout
        self._within = within
        self._monitor = self._driver.monitor(span)
        self._portions: list[LocalPortion] = []
        self._was_lent = False
        self._waited_for_children = False
        self._nested_leftover: str | None = None
        self._settlements: list[Settlement] | None = None
        self._unwritten: list[Block] = []
        self._asked_at = asked_at
        self._granted_at = time.time()
        self._closing_at = self._granted_at
        self.waited = self._granted_at - asked_at
        self.devices = self._host.devices_of(span, in_container=False)
        self.environment = self.devices.pinning()
        self.environment[LEASE_VARIABLE] = lease_for_children(self._host, id, span.slots)

    @property
    def is_closed(self) -> bool:
        return self._settlements is not None

    def new_tag(self) -> str:
        return f"{self.id}.{next(_numbers)}"

    def lend_to_container(self) -> Devices:
        self._was_lent = True
        return self._host.devices_of(self.span, in_container=True)

    # Dividing it.

    def portion(
        self, need: Need, holder: str, in_container: bool, preferred: Sequence[Portion] = ()
    ) -> LocalPortion:
        portion = LocalPortion(
            self.new_tag(),
            holder,
            self._place(need, holder, preferred),
            in_container,
            self._driver,
            self._host,
            self._neighbours,
            self._reporter.progress,
        )
        self._portions.append(portion)
        return portion

    def withdraw(self, portion: Portion) -> None:
        self._portions = [other for other in self._portions if other is not portion]

    def _place(self, need: Need, holder: str, preferred: Sequence[Portion]) -> Span:
        inventory = self.span.inventory
        if need.lnc not in (None, self.span.lnc):
            raise InputError(
                f"{holder} runs at logical core size {need.lnc}; "
                f"mark the test neuron(lnc={need.lnc})"
            )
        lnc = None if self.span.lnc == inventory.lnc else self.span.lnc
        need = dataclasses.replace(need, lnc=lnc)
        want = self._want(need, holder)
        busy = [one for one in self._portions if not one.release or one.release.verdict == "held"]
        taken = union(portion.span.slots for portion in busy)
        for earlier in reversed(self._portions):
            if earlier in preferred and not earlier.span.slots & taken:
                return earlier.span
        outside = inventory.slots & ~self.span.slots
        places = fit([want], taken | outside, inventory.physical_per_device)
        if places:
            return Span(inventory, places[0], self.span.lnc)
        for portion in busy:
            if portion.release:
                held = portion.release.describe_held(portion.holder, str(portion.span))
                raise AssertionError(f"{holder} can't start: {held}")
        cores = (taken.bit_count() + want.size) // self.span.lnc
        raise InputError(
            f"{holder} needs {self._name(need)}, and of this test's {self.span}, "
            f"something else runs on {inventory.name(taken)}; stop it, or ask for more with "
            f"@pytest.mark.neuron(cores={cores})"
        )

    def _want(self, need: Need, holder: str) -> Want:
        # A size that the chip refuses is a skip, and not the marker's fault.
        size = self._host.hardware.check_size(need, self.span.inventory)
        try:
            return self._host.wants([need], self.span.slots)[0]
        except Unsuitable:
            raise InputError(
                f"{holder} needs {self._name(need)}, and this test's lease is {self.span}; "
                f"ask for enough with @pytest.mark.neuron(cores={size}) or more"
            ) from None

    def _name(self, need: Need) -> str:
        return need.describe(self.devices.accelerator)

    def _neighbours(self) -> int:
        """The slots of other leases and their leaks, and of whatever runs on this one."""
        others = 0
        with contextlib.suppress(LeaseError):
            state = self._client.ledger.peek()
            leaked = [block.slots for block in state.blocks if block.kind in ("leaked", "orphaned")]
            others = (state.leased | union(leaked)) & ~self.span.slots
        return others | union(one.span.slots for one in self._portions if not one.release)

    # The test's own use of it.

    def await_free(self, timeout: float) -> Release:
        return self._read_release(timeout, self._await_children(timeout))

    def _await_children(self, timeout: float) -> list[Process]:
        """The test's own processes that outlast the timeout. They may yet take the cores."""
        if self._within:
            return []  # the cores stay with this process, and its watchdog minds them afterwards
        if self._waited_for_children:
            timeout = 0
        self._waited_for_children = True
        for _ in backoff(timeout):
            pids = started_by_tests(self.id)
            if not pids:
                self._waited_for_children = False
                break
            named = format_ids(pids)
            self._reporter.progress(f"waiting for pid {named}, which a test started, to end")
        return [Process(pid, procs.command_line(pid), uses_runtime=False) for pid in pids]

    def _read_release(self, timeout: float, children: list[Process]) -> Release:
        def on_wait() -> None:
            self._reporter.progress(f"waiting for {self.span} to be released")

        # Neither a child that has been waited for nor this process is about to exit.
        if children or (not self._within and self._is_held_by_pytest()):
            timeout = 0
        release = self._monitor.await_release(self._is_ours(), timeout, on_wait)
        if not children:
            return release
        detail = (
            f"the test started {', '.join(map(str, children))}, which may yet take the "
            f"{self.devices.accelerator.core}s; wait for it, end it, or start it from a fixture "
            "of wider scope"
        )
        release = release.held_by(SourceReading("children", True, detail))
        return dataclasses.replace(release, holders=tuple(children))

    def _is_ours(self) -> IsOurs:
        if self._was_lent or not self._driver.pids_are_ours:
            return None
        known = {os.getpid()}.union(*(portion.pids for portion in self._portions))
        lease = self.environment[LEASE_VARIABLE]
        return lambda pid: pid in known or procs.variable_of(pid, LEASE_VARIABLE) == lease

    def _is_held_by_pytest(self) -> bool:
        return self._driver.is_held_by_this_process(self.span)

    # Its end.

    def begin_closing(self) -> None:
        self._closing_at = time.time()
        folder = nested_dir(self._host.paths, self.id)
        if folder.exists():
            self._nested_leftover = end_nested_run(folder, self._sweep)

    def close(self, leftover: str | None) -> list[Settlement]:
        if self._settlements is None:
            self._settlements = self._settle(leftover)
        # A timer may cut this call short, and then the next one finishes it.
        blocks = self._unwritten
        self._unwritten = []
        if self._within:
            self._within.verdict = self.verdict
            return self._settlements
        try:
            self._client.release(self.id, blocks)
        except LeaseError as error:
            self._reporter.warn(f"{self.span} could not be given back yet: {error}")
        return self._settlements

    def _settle(self, leftover: str | None) -> list[Settlement]:
        judgements: dict[str | None, Judgement] = {}
        for portion in reversed(self._portions):
            assert portion.release
            tag = portion.tag if portion.has_leftover else None
            judged = Judgement(portion.holder, portion.monitor, portion.release, tag)
            judgements[portion.tag] = judged
        of_servers = worst(judged.release.verdict for judged in judgements.values())
        leftovers = "; ".join(filter(None, (leftover, self._nested_leftover)))
        own = self._judge_the_test(leftovers, a_server_leaked=of_servers == "held")
        # The same silent sources need not be told of twice.
        if own and not own.release.verdict == of_servers == "unverified":
            judgements[None] = own

        settlements = []
        blocks = []
        for tag, judged in judgements.items():
            text = f"{judged.holder} on {judged.monitor.span}"
            if judged.is_held:
                text = _describe_leak(judged, self.label, self._driver)
                blocks.append(_block_for(judged, self.label, self._client.owner))
            settlements.append(Settlement(tag, judged.release, text))
        for one in self._portions:
            if one.stuck_elsewhere:
                blocks.append(_block_for_strays(one.stuck_elsewhere, one.holder, self.label))
        self._unwritten = blocks
        self.verdict = worst(one.release.verdict for one in settlements)
        self._report_timeline(leaked=union(block.slots for block in blocks))
        return settlements

    def _judge_the_test(self, leftover: str, a_server_leaked: bool) -> Judgement | None:
        """None where the servers' own verdicts say all that there is to say."""
        timeout = self._release_timeout
        waited_before = self._within is not None and self._within.verdict == "held"
        if a_server_leaked or leftover or waited_before:
            timeout = 0
        children = self._await_children(timeout)
        if leftover or children:
            release = self._read_release(0, children)
            if leftover:
                release = release.held_by(SourceReading("stop", True, leftover))
            return Judgement(self.label, self._monitor, release, still_running=self.id)
        # Cores leased for life may stay with pytest itself, but not with a test's subprocess.
        stays_with_pytest = self._within is not None and self._is_held_by_pytest()
        if a_server_leaked or stays_with_pytest or not self.open_to_the_test:
            return None
        return Judgement(self.label, self._monitor, self._read_release(timeout, []))

    def abandon(self) -> None:
        self._closing_at = time.time()
        self._report_timeline(leaked=0)

    def _report_timeline(self, leaked: int) -> None:
        times = (self._asked_at, self._granted_at, self._closing_at, time.time())
        histories = [(one.span.slots, one.holder, one.history) for one in self._portions]
        segments = timeline.segments(
            self.span, self.label, times, histories, leaked, self.open_to_the_test
        )
        self._reporter.emit(LeaseEnded(segments))


def _describe_leak(judged: Judgement, label: str, driver: Driver) -> str:
    """`label` names the test that had the lease."""
    span = judged.monitor.span
    accelerator = span.inventory.accelerator
    held = judged.release.describe_held(judged.holder, str(span))
    if judged.release.fault:
        return f"{held}\nIt is out of use. See `pytest-neuron doctor`."
    if judged.holder == label and driver.is_held_by_this_process(span):
        return (
            f"pytest itself holds {span}: a test used the {accelerator.title} runtime in this "
            f"process, which keeps its {accelerator.core}s until it exits. Run with "
            f"--neuron-worker-cores={len(span.cores)}, or move that code to a subprocess."
        )
    return f"{held}\nOut of use until seen free: {count(len(span.cores), accelerator.core)}."


def _block_for(judged: Judgement, label: str, owner: Owner) -> Block:
    slots = judged.monitor.span.slots
    holders = judged.release.holders
    pids = [holder.pid for holder in holders]
    reason = f"leaked by {judged.holder}"
    if judged.holder != label:
        reason += f" in {label}"
    if judged.still_running:
        tag = judged.still_running
        return Block(slots, "orphaned", reason, time.time(), pids, owner=owner, tag=tag)
    if judged.release.fault:
        return block_for(Taken(slots, judged.release.fault, failed=True))
    if holders:
        reason += f", held by {', '.join(map(str, holders))}"
    baseline = [list(pair) for pair in (judged.monitor.baseline or {}).items()]
    return Block(slots, "leaked", reason, time.time(), pids, baseline)


def _block_for_strays(slots: int, holder: str, label: str) -> Block:
    reason = f"leaked by {holder} in {label}, outside its lease"
    idle_before = [[slot, 0] for slot in bits(slots)]
    return Block(slots, "leaked", reason, time.time(), [], idle_before)
