"""Copies an endpoint's log from CloudWatch, which has it late, in pages, and for every instance."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pytest_neuron.core.log import Log
from pytest_neuron.errors import NoEvidence
from pytest_neuron.runtimes.sagemaker.clients import AWS_ERRORS, code_of, explain, may_pass
from pytest_neuron.runtimes.sagemaker.description import IN_SERVICE, EndpointState
from pytest_neuron.util.urls import HostedAddress

# How much of the past is copied. No start may take longer.
_LOOK_BACK = 3600.0
# A line may arrive after later ones, so each reading goes over this much of the last again.
_OVERLAP = 60.0
_LONGEST_READING = 30.0
_MOST_EVENTS = 200_000

Event = Mapping[str, Any]


class TooLong(Exception):
    """There is more of the log than one reading can take."""


class CloudWatchLog:
    """Writes only the lines of instances that run now, or an old crash would fail a new one."""

    def __init__(self, logs: Any, address: HostedAddress, log: Log) -> None:
        self.instances: tuple[str, ...] = ()
        self.is_from_the_start = False
        self._logs = logs
        self._is_a_component = bool(address.component)
        self._group = f"/aws/sagemaker/Endpoints/{address.endpoint}"
        if address.component:
            self._group = f"/aws/sagemaker/InferenceComponents/{address.component}"
        self._log = log
        self._read_up_to: float | None = None
        # The ids of the events that the next reading may give again.
        self._known: set[str] = set()
        # For each instance: its lines that are not in the log yet, and the time of its last.
        self._unwritten: dict[str, list[Event]] = defaultdict(list)
        self._last_heard: dict[str, float] = {}

    def catch_up(self, state: EndpointState, instance_counts: Mapping[str, int]) -> None:
        if self._log.unavailable:
            return
        now = time.time()
        start = self._start_of_reading(state, now)
        try:
            events = self._events(start, now)
        except TooLong:
            self._log.note_loss("CloudWatch has more of it than can be read in time")
            self._read_up_to = now + _OVERLAP
            return
        except AWS_ERRORS as error:
            if may_pass(error):
                self._log.lag = f"its log can't be read just now: {explain(error)}"
            else:
                self._log.make_unavailable(f"its log can't be read from CloudWatch: {error}")
            return
        self._log.lag = None
        self.is_from_the_start |= start == state.created
        self._read_up_to = now
        self._keep(event for event in events if event["eventId"] not in self._known)
        self._known = {event["eventId"] for event in events}
        self.instances = self._current_instances(state, instance_counts)
        for instance in self.instances:
            if instance in self._unwritten:
                self._log.write_from(instance, _text_of(self._unwritten.pop(instance)))

    def search(self, state: EndpointState, instance: str, phrases: Sequence[str]) -> str:
        if self._log.unavailable:
            raise NoEvidence(self._log.unavailable)
        any_phrase = " ".join(f'?"{phrase}"' for phrase in phrases)
        try:
            events = self._events(
                state.created, time.time(), logStreamNamePrefix=instance, filterPattern=any_phrase
            )
        except TooLong:
            raise NoEvidence(f"it can't be searched in {_LONGEST_READING:g} s") from None
        except AWS_ERRORS as error:
            raise NoEvidence(explain(error)) from None
        return self._log.redact(_text_of(events))

    def _start_of_reading(self, state: EndpointState, now: float) -> float:
        """The group outlives an endpoint, and may hold the log of an earlier one of this name."""
        if self._read_up_to is not None:
            start = self._read_up_to - _OVERLAP
        elif state.status == "Failed":
            start = state.changed - _LOOK_BACK
        else:
            start = now - _LOOK_BACK
        return max(start, state.created)

    def _events(self, start: float, end: float, **filters: str) -> list[Event]:
        """Read the events between two times. With no end, a busy log would have no last page."""
        pages = self._logs.get_paginator("filter_log_events").paginate(
            logGroupName=self._group,
            startTime=int(min(start, end) * 1000),
            endTime=int(end * 1000),
            **filters,
        )
        deadline = time.monotonic() + _LONGEST_READING
        events: list[Event] = []
        try:
            for page in pages:
                events += page["events"]
                if time.monotonic() > deadline or len(events) > _MOST_EVENTS:
                    raise TooLong
        except AWS_ERRORS as error:
            # The group appears with its first line.
            if code_of(error) != "ResourceNotFoundException":
                raise
        return events

    def _keep(self, events: Iterable[Event]) -> None:
        for event in events:
            # Each copy of a component has a stream. An endpoint's begin VARIANT/INSTANCE-ID.
            instance = event["logStreamName"]
            if not self._is_a_component:
                instance = "/".join(instance.split("/")[:2])
            self._unwritten[instance].append(event)
            heard = max(self._last_heard.get(instance, 0), event["timestamp"] / 1000)
            self._last_heard[instance] = heard

    def _current_instances(
        self, state: EndpointState, counts: Mapping[str, int]
    ) -> tuple[str, ...]:
        """The instances that logged last. No API lists them, but SageMaker pings each one."""
        latest_first = sorted(self._last_heard, key=self._last_heard.__getitem__, reverse=True)
        if state.status == IN_SERVICE:
            # Those of before an update may have logged last, while the new ones' lines are late.
            latest_first = [one for one in latest_first if self._last_heard[one] >= state.changed]
        if not counts:
            return tuple(latest_first[:1])
        current: list[str] = []
        for prefix, count in counts.items():
            current += [one for one in latest_first if one.startswith(prefix)][:count]
        return tuple(sorted(current))


def _text_of(events: Iterable[Event]) -> str:
    return "".join(event["message"].rstrip("\n") + "\n" for event in events)
