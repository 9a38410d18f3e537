"""The settings that a server really selected, each with its proof."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_neuron.core.log import Log, line_of
from pytest_neuron.errors import InputError, NoEvidence, hide_expected
from pytest_neuron.util.files import printable, shorten

__tracebackhide__ = hide_expected

SHAPE = ("batch_size", "sequence_length", "tensor_parallel", "dtype")
# The lengths for which a graph was compiled, shortest first.
BUCKETS = ("prefill_buckets", "decode_buckets")
SETTINGS = (*SHAPE, *BUCKETS, "workers", "cache")
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}
_COMPILED = re.compile(r"Call compiler with cmd|Compilation Successfully Completed")
# Also printed by a warm start, which compiles one small graph outside the cache.
_COMPILER_RAN = re.compile(r"Compiler status PASS")
_REUSED = re.compile(r"Using a cached neff|Fetched cached |loaded pre-?compiled model artifacts")
# The first that is in the log decides.
_CACHE_SIGNS = (("compiled", _COMPILED), ("hit", _REUSED), ("compiled", _COMPILER_RAN))
_CONFIG_KEYS = {
    # Not ctx_batch_size, nor a top-level max_length: those look alike and aren't.
    "batch_size": ("tkg_batch_size", "batch_size"),
    "sequence_length": ("seq_len", "sequence_length"),
    "tensor_parallel": ("tp_degree", "num_cores"),
    "dtype": ("torch_dtype", "auto_cast_type"),
}
_IF_REWORDED = (
    "\nIf this image or SDK words it differently, check the log and report the new wording."
)

# Each setting's value, and the line or reply that shows it.
Reading = dict[str, tuple[Any, str]]


@dataclass(frozen=True)
class Source:
    """A place where a server shows some of its settings."""

    where: str
    gives: tuple[str, ...]
    read: Callable[[], Reading]
    # Its answer can change while the server runs.
    changes: bool = False
    # It loads the server, so only an assertion asks for it.
    intrusive: bool = False
    # It can still be read after the server has ended.
    outlasts: bool = False


@dataclass(frozen=True)
class Evidence:
    """A setting's value, where it was found, and the line or reply that shows it."""

    value: Any
    where: str
    proof: str


class _Missing(NoEvidence, KeyError):
    """No evidence of a setting, which to a mapping is a missing key."""

    __str__ = Exception.__str__


def are_lengths(value: Any) -> bool:
    """Whether this could be a graph's buckets."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(type(length) is int and length > 0 for length in value)


def normalise(name: str, value: Any) -> Any:
    if name in BUCKETS and are_lengths(value):
        return sorted(set(value))
    if name != "dtype" or value is None:
        return value
    text = str(value).lower().removeprefix("torch.")
    return _DTYPES.get(text, text)


class Selected(Mapping[str, Any]):
    """Holds only settings that have evidence; asking for another raises `NoEvidence`."""

    def __init__(
        self,
        server: str,
        sources: Sequence[Source],
        caps: Callable[[], Reading] = dict,
        is_running: Callable[[], bool] = lambda: True,
    ) -> None:
        """`caps` reads the limits that may keep a server below what it was built for."""
        self._server = server
        self._sources = sources
        self._read_caps = caps
        self._is_running = is_running
        self._readings: dict[Source, Reading] = {}
        self._caps: Reading = {}

    def evidence(self, name: str, intrude: bool = False) -> Evidence:
        if name not in SETTINGS:
            raise _Missing(f"{name!r} is not a setting; there are: {', '.join(SETTINGS)}")
        places = []
        advice = ""
        for source in self._sources:
            if name not in source.gives or (source.intrusive and not intrude):
                continue
            try:
                value, proof = self._reading(source).get(name, (None, ""))
            except NoEvidence as why_not:
                places.append(f"\n  {source.where} ({why_not})")
                continue
            if value is not None:
                proof = printable(shorten(proof, 400))
                return Evidence(normalise(name, value), source.where, proof)
            places.append(f"\n  {source.where}")
            advice = _IF_REWORDED
        if not places:
            raise _Missing(f"{self._server} reports no {name}, other than by echoing the request")
        raise _Missing(
            f"{self._server} gave no evidence of its {name}. Looked in:{''.join(places)}{advice}"
        )

    def _reading(self, source: Source) -> Reading:
        """What can change is read afresh for as long as it can be. After that, the last stands."""
        if source.changes:
            if source.outlasts or self._is_running():
                self._readings.pop(source, None)
                self._readings[source] = source.read()
        elif not self._readings.get(source):
            self._readings[source] = source.read()
        return self._readings.get(source, {})

    def __getitem__(self, name: str) -> Any:
        return self.evidence(name).value

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in SETTINGS if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        # Only what has been read: pytest calls this while it reports a failure.
        return f"<selected by {self._server}: {self.known()}>"

    def read_all(self) -> None:
        """Each source once, skipping those that could add nothing."""
        for source in self._sources:
            wanted = source.changes or set(source.gives) - self.known().keys()
            if wanted and not source.intrusive:
                with contextlib.suppress(NoEvidence):
                    self._reading(source)
        self._update_caps()

    def _update_caps(self) -> None:
        """No request gets past the largest decode bucket, whatever length the server admits."""
        self._caps |= self._read_caps()
        buckets = self._read_so_far().get("decode_buckets")
        limit, _ = self._caps.get("sequence_length", (math.inf, ""))
        if buckets and buckets[-1] < limit:
            self._caps["sequence_length"] = (buckets[-1], f"the decode buckets {buckets}")

    def binding_caps(self) -> dict[str, int]:
        """Of the caps that have been read, those below the selected value."""
        known = self.known()
        return {name: cap for name, (cap, _) in self._caps.items() if cap < known.get(name, 0)}

    def known(self) -> dict[str, Any]:
        """What has been read so far, for a report, in which a setting is a number or text."""
        known = self._read_so_far()
        for name in known.keys() & BUCKETS:
            known[name] = ", ".join(map(str, known[name]))
        return known

    def _read_so_far(self) -> dict[str, Any]:
        """Each setting from its best source."""
        known = {}
        for source in reversed(self._sources):
            for name, (value, _) in self._readings.get(source, {}).items():
                if value is not None:
                    known[name] = normalise(name, value)
        return known

    def compare(self, expected: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
        """Raise unless the server runs with these settings."""
        _check_expectations(expected)
        if "sequence_length" in expected:
            self.get("decode_buckets")  # they may cap it
        self._update_caps()
        wrong = []
        missing = []
        for name, value in expected.items():
            try:
                found = self.evidence(name, intrude=True)
            except NoEvidence as error:
                missing.append(error)
                continue
            mismatch = self._mismatch(name, value, found, asked.get(name, "nothing"))
            if mismatch:
                wrong.append(mismatch)
        if wrong:
            raise AssertionError("\n".join(wrong))
        if missing:
            raise NoEvidence(*missing[0].args)

    def _mismatch(self, name: str, expected: Any, found: Evidence, asked: Any) -> str | None:
        cap = self.binding_caps().get(name)
        if found.value != normalise(name, expected):
            headline = f"{self._server} selected {name} {found.value!r}, not {expected!r}"
        elif cap is not None:
            headline = f"{self._server} is built for {name} {found.value}, but capped at {cap}"
        else:
            return None
        lines = [
            headline,
            f"  asked:    {asked}",
            f"  selected: {found.value}",
            f"  source:   {found.where}",
            f"  evidence: {found.proof}",
        ]
        if cap is not None:
            lines.append(f"  cap:      {cap}, by {printable(self._caps[name][1])}")
        return "\n".join(lines)


def _check_expectations(expected: Mapping[str, Any]) -> None:
    choices = f"there are: {', '.join(SETTINGS)}"
    if not expected:
        raise InputError(f"assert_selected takes at least one setting; {choices}")
    for name, value in expected.items():
        if name not in SETTINGS:
            raise InputError(f"assert_selected takes no {name}; {choices}")
        if name in BUCKETS:
            if not are_lengths(value):
                raise InputError(f"{name} is a list of lengths, and {value!r} is not")
        elif name not in ("dtype", "cache") and type(value) is not int:
            raise InputError(f"{name} is a whole number, and {value!r} is not")


def matches_in(log: Log, pattern: str) -> Iterator[re.Match[str]]:
    """Every match in a log that has lost nothing. Part of a log may show part of a shape."""
    log.check_whole()
    return log.find_all(re.compile(pattern))


def last_line(log: Log, pattern: str, *names: str) -> Reading:
    """The groups of a pattern's last match, as these settings."""
    matches = deque(matches_in(log, pattern), maxlen=1)
    if not matches:
        return {}
    found = matches[-1]
    reading: Reading = {}
    for name, text in zip(names, found.groups(), strict=True):
        value = int(text) if text.isdecimal() else text
        reading[name] = (value, line_of(found))
    return reading


def saved_settings(data: bytes | None) -> dict[str, Any]:
    """A `neuron_config.json`: NxD Inference nests its settings, optimum-neuron doesn't."""
    try:
        config = json.loads(data or b"")
    except ValueError:
        return {}
    for section in ("neuron_config", "neuron"):
        if isinstance(config, dict) and config.get(section):
            config = config[section]
            break
    if not isinstance(config, dict):
        return {}
    return config


def config_file(data: bytes | None) -> Reading:
    """The shape in a `neuron_config.json`."""
    config = saved_settings(data)
    reading: Reading = {}
    for name, keys in _CONFIG_KEYS.items():
        for key in keys:
            if config.get(key):
                reading[name] = (config[key], f'"{key}": {json.dumps(config[key])}')
                break
    return reading


def compiled_since(log: Log, offset: int) -> bool:
    return any(log.find_all(_COMPILED, offset)) or any(log.find_all(_COMPILER_RAN, offset))


def cache_source(log: Log) -> Source:
    """Whether the server has compiled so far. One that hit the cache at first may yet do so."""
    where = "the compiler's lines in the log"
    return Source(where, ("cache",), _CacheSigns(log).read, changes=True, outlasts=True)


class _CacheSigns:
    """Follows a log for the compiler's lines, reading only what is new each time."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._offset = 0
        self._first_lines: dict[re.Pattern[str], str] = {}

    def read(self) -> Reading:
        self._log.check_whole()
        end = self._log.size
        for _, pattern in _CACHE_SIGNS:
            # Nothing outweighs a compile.
            if self._first_lines.keys().isdisjoint((pattern, _COMPILED)):
                self._search(pattern)
        self._offset = end
        for value, pattern in _CACHE_SIGNS:
            if pattern in self._first_lines:
                return {"cache": (value, self._first_lines[pattern])}
        return {}

    def _search(self, pattern: re.Pattern[str]) -> None:
        found = next(self._log.find_all(pattern, self._offset), None)
        if found:
            self._first_lines[pattern] = line_of(found)


def common_value(values: dict[str, int | None]) -> int | str | None:
    """The value that all models or instances share. If they differ, a text that is no number."""
    distinct = set(values.values())
    if None in distinct:
        return None
    if len(distinct) == 1:
        return distinct.pop()
    return ", ".join(f"{value} in {name}" for name, value in values.items())
