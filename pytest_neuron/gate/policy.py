"""The gate's limits and accepted changes. `docs/guides/gate.md` describes their file."""

from __future__ import annotations

import datetime
import difflib
import fnmatch
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from pytest_neuron.errors import InputError
from pytest_neuron.gate.result import Size
from pytest_neuron.util.yamlfile import read_yaml

CHANGES = (
    "failing",
    "skipped",
    "missing",
    "server",
    "selected",
    "leak",
    "drift",
    "slower",
    "load_time",
    "metric",
)
DEFAULT_SLOWDOWN = 0.10
# No run is so much slower.
_ANY_SLOWDOWN = 1e6

_LIMITS = ("slowdown", "output_drift", "load_time", "metrics")
_SIZED_CHANGES = ("drift", "slower", "load_time", "metric")
# A comma with three digits after it could be a thousands separator.
_PERCENTAGE = re.compile(r"\s*([0-9]{1,6}(?:[.,][0-9]{1,2})?|[0-9]{1,6}\.[0-9]{1,9})\s*%\s*")
_NUMBER = re.compile(
    r"\s*([-+]?(?:[0-9]{1,20},[0-9]{1,2}|[0-9]{0,20}\.?[0-9]{1,20}(?:[eE][-+]?[0-9]{1,2})?))\s*"
)

_Inherited = TypeVar("_Inherited", bound="float | None")


@dataclass(frozen=True)
class Acceptance:
    """A change that the team has decided to let through."""

    test: str
    change: str
    reason: str
    # If given, the finding must contain this text.
    detail: str = ""
    # The last day on which it holds.
    until: datetime.date | None = None
    up_to: Size | None = None

    def covers(self, test: str, change: str, detail: str) -> bool:
        """Tells whether a finding is the one that this entry speaks of."""
        if change != self.change or not matches(self.test, test):
            return False
        if not self.detail:
            return True
        # Text that is pasted from a page may have other spaces.
        words = r"\s+".join(re.escape(word) for word in self.detail.split())
        whole_words = rf"(?<!\w){words}(?!\w)"
        return re.search(whole_words, detail) is not None

    def allows(self, size: Size | None) -> bool:
        """Tells whether a finding's size is within `up_to`."""
        if self.up_to is None:
            return True
        if size is None or size.is_share != self.up_to.is_share:
            return False
        # As printed, so that a size which is copied into the policy is within it.
        return float(f"{size.value:.4g}") <= self.up_to.value * (1 + 1e-9)


@dataclass(frozen=True)
class MetricLimits:
    """How far a metric may move, as a share of the baseline's value, and its bounds."""

    rise: float | None = None
    drop: float | None = None
    min: float | None = None
    max: float | None = None

    def over(self, general: MetricLimits) -> MetricLimits:
        """Fills in what these limits leave out."""
        return MetricLimits(
            rise=_own_or(self.rise, general.rise),
            drop=_own_or(self.drop, general.drop),
            min=_own_or(self.min, general.min),
            max=_own_or(self.max, general.max),
        )


@dataclass(frozen=True)
class OwnLimits:
    """The limits of the tests that match a pattern. None leaves the general limit in force."""

    test: str
    slowdown: float | None = None
    output_drift: float | None = None
    load_time: float | None = None
    metrics: dict[str, MetricLimits] = field(default_factory=dict)


@dataclass(frozen=True)
class Policy:
    """The limits that a candidate must keep. Shares are fractions: 0.1 is 10%."""

    slowdown: float = DEFAULT_SLOWDOWN
    # None unless the policy names it.
    output_drift: float | None = None
    # These have one sample each, so they gate only when they are given.
    load_time: float | None = None
    metrics: dict[str, MetricLimits] = field(default_factory=dict)
    tests: tuple[OwnLimits, ...] = ()
    accept: tuple[Acceptance, ...] = ()

    def for_test(self, test: str) -> Policy:
        """Gives the limits of one test. A later entry overrides an earlier one."""
        policy = self
        for own in self.tests:
            if matches(own.test, test):
                policy = policy._with(own)
        return policy

    def at_any_speed(self) -> Policy:
        """Gives these limits, without those on times."""
        tests = tuple(replace(own, slowdown=None, load_time=None) for own in self.tests)
        return replace(self, slowdown=_ANY_SLOWDOWN, load_time=None, tests=tests)

    def limits_of(self, metric: str) -> MetricLimits | None:
        """Finds a metric's limits, which also hold for its numbered repeats."""
        if metric in self.metrics:
            return self.metrics[metric]
        return self.metrics.get(re.sub(r" #[0-9]+$", "", metric))

    def _with(self, own: OwnLimits) -> Policy:
        metrics = dict(self.metrics)
        for name, limits in own.metrics.items():
            metrics[name] = limits.over(metrics.get(name, MetricLimits()))
        return replace(
            self,
            slowdown=_own_or(own.slowdown, self.slowdown),
            output_drift=_own_or(own.output_drift, self.output_drift),
            load_time=_own_or(own.load_time, self.load_time),
            metrics=metrics,
        )


def matches(pattern: str, test: str) -> bool:
    """Tells whether a test's id fits a pattern. Only * is special: ids are full of brackets."""
    escaped = re.sub(r"[\[?]", r"[\g<0>]", pattern)
    return fnmatch.fnmatchcase(test, escaped)


def _own_or(own: float | None, general: _Inherited) -> float | _Inherited:
    if own is None:
        return general
    return own


def load(path: Path) -> Policy:
    """Reads a policy file."""
    document = read_yaml(path, "policy file")
    try:
        return _policy(document or {})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _policy(document: object) -> Policy:
    stated = _mapping(document, "the file", (*_LIMITS, "tests", "accept"))
    return Policy(
        slowdown=_own_or(_percentage(stated, "slowdown"), DEFAULT_SLOWDOWN),
        output_drift=_percentage(stated, "output_drift"),
        load_time=_percentage(stated, "load_time"),
        metrics=_metrics(stated),
        tests=tuple(_own_limits(entry, where) for entry, where in _entries(stated, "tests")),
        accept=tuple(_acceptance(entry, where) for entry, where in _entries(stated, "accept")),
    )


def _entries(stated: dict[str, object], key: str) -> Iterator[tuple[object, str]]:
    """Gives each entry of a list, and its name for errors."""
    entries = stated.get(key) or []
    if not isinstance(entries, list):
        raise InputError(f"{key} must be a list: begin each entry with `- test:`")
    for number, entry in enumerate(entries, 1):
        yield entry, f"{key}, entry {number},"


def _own_limits(entry: object, where: str) -> OwnLimits:
    stated = _mapping(entry, where, ("test", *_LIMITS))
    return OwnLimits(
        test=_text(stated, "test", where),
        slowdown=_percentage(stated, "slowdown", f"{where} "),
        output_drift=_percentage(stated, "output_drift", f"{where} "),
        load_time=_percentage(stated, "load_time", f"{where} "),
        metrics=_metrics(stated),
    )


def _metrics(stated: dict[str, object]) -> dict[str, MetricLimits]:
    listed = stated.get("metrics") or {}
    if not isinstance(listed, dict):
        raise InputError("metrics must be YAML's `name: value` lines")
    metrics = {}
    for name, value in listed.items():
        limits = _metric_limits(value, str(name))
        if limits != MetricLimits():
            metrics[str(name)] = limits
    return metrics


def _metric_limits(value: object, name: str) -> MetricLimits:
    stated = _mapping(value, name, ("rise", "drop", "min", "max"))
    least = _number(stated, "min", f"{name}: ")
    most = _number(stated, "max", f"{name}: ")
    if least is not None and most is not None and least > most:
        raise InputError(f"{name}: min is above max, so no value could pass")
    return MetricLimits(
        rise=_percentage(stated, "rise", f"{name}: "),
        drop=_percentage(stated, "drop", f"{name}: "),
        min=least,
        max=most,
    )


def _acceptance(entry: object, where: str) -> Acceptance:
    stated = _mapping(entry, where, ("test", "change", "reason", "detail", "until", "up_to"))
    test = _text(stated, "test", where)
    change = _text(stated, "change", where).lower()
    reason = _text(stated, "reason", where)
    detail = ""
    if "detail" in stated:
        detail = _text(stated, "detail", where)
    if change not in CHANGES:
        raise InputError(f"{where} has change {change!r}; it must be one of {', '.join(CHANGES)}")
    return Acceptance(
        test, change, reason, detail, _until(stated, where), _up_to(stated, change, where)
    )


def _until(stated: dict[str, object], where: str) -> datetime.date | None:
    if "until" not in stated:
        return None
    text = _text(stated, "until", where)
    try:
        return datetime.datetime.strptime(text.replace("/", "-"), "%Y-%m-%d").date()
    except ValueError:
        raise InputError(
            f"{where} has until {text[:40]!r}; write a day as year-month-day, such as 2027-01-31"
        ) from None


def _up_to(stated: dict[str, object], change: str, where: str) -> Size | None:
    if "up_to" not in stated:
        return None
    if change not in _SIZED_CHANGES:
        raise InputError(
            f"{where} has up_to, but `{change}` has no size; only {', '.join(_SIZED_CHANGES)} do"
        )
    # Some measures of drift are plain numbers.
    is_share = change != "drift" or "%" in _scalar(stated["up_to"])
    if is_share:
        value = _percentage(stated, "up_to", f"{where} ")
    else:
        value = _number(stated, "up_to", f"{where} ")
    assert value is not None
    return Size(value, is_share)


def _mapping(value: object, where: str, keys: Collection[str]) -> dict[str, object]:
    """Checks that a value is a mapping of known keys, in any case and with - or _."""
    if not isinstance(value, dict):
        raise InputError(f"{where} must be YAML's `name: value` lines, of {', '.join(keys)}")
    tidied = {}
    for typed, item in value.items():
        key = str(typed).strip().lower().replace("-", "_")
        if key not in keys:
            raise InputError(f"{where} has no key {key!r}; {_hint(key, keys)}")
        if key in tidied:
            raise InputError(f"{where} has {key} twice; keep one")
        tidied[key] = item
    return tidied


def _hint(unknown: str, keys: Collection[str]) -> str:
    close = difflib.get_close_matches(unknown, keys, n=1)
    if close:
        return f"did you mean {close[0]}?"
    return f"it takes {', '.join(keys)}"


def _text(stated: dict[str, object], key: str, where: str) -> str:
    value = stated.get(key)
    if isinstance(value, list | dict):
        raise InputError(f"{where} takes one {key}; write an entry for each")
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{where} needs a {key}")
    # Text that is copied from a web page has no-break spaces, which would match nothing.
    return value.replace("\xa0", " ").strip()


def _scalar(value: object) -> str:
    """Gives a value as it was typed, and nothing for a list, a mapping or a blank."""
    if isinstance(value, str):
        return value
    return ""


def _percentage(stated: dict[str, object], key: str, where: str = "") -> float | None:
    if key not in stated:
        return None
    found = _PERCENTAGE.fullmatch(_scalar(stated[key]))
    if not found:
        # 0.1 could be a tenth, or a tenth of a percent.
        raise InputError(f"{where}{key} must be a number and a % sign, such as 10%")
    return float(found[1].replace(",", ".")) / 100


def _number(stated: dict[str, object], key: str, where: str) -> float | None:
    if key not in stated:
        return None
    found = _NUMBER.fullmatch(_scalar(stated[key]))
    if not found:
        raise InputError(f"{where}{key} must be a plain number, such as 0.85 or 1200")
    return float(found[1].replace(",", "."))
