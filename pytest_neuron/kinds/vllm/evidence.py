"""Where each build of vLLM shows the settings that it selected."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from pytest_neuron.core.log import Log, line_of
from pytest_neuron.errors import NoEvidence
from pytest_neuron.kinds.vllm.arguments import FLAGS, OPTIMUM_FLAGS
from pytest_neuron.probes.client import Client
from pytest_neuron.probes.evidence import (
    BUCKETS,
    SHAPE,
    Reading,
    Source,
    last_line,
    matches_in,
    normalise,
)

TERMINAL_LINE = re.compile(
    r"EngineCore (?:failed to start|encountered a fatal error)\.|WorkerProc failed to start\."
    r"|Engine core initialization failed|Engine core proc \S+ died unexpectedly"
    r"|engine core exited unexpectedly"
)
# Each line that `optimum_sources` reads has one of these.
OPTIMUM_PHRASES = ("cached configuration is available", "non-default args")
# The first /server_info collects details of the system, which takes a quarter of a minute.
_SERVER_INFO_TIMEOUT = 120
_TRACED = r"HLO(?: for|:) token_generation_model\b.{0,200}?torch\.Size\(\[([0-9]{1,9}), 1\]\)"
_DECODE_TARGETS = r"decode compile targets: \[([0-9(), ]{1,20000})\]"
_WARMED_UP = r"Warmed up decode \(batch=([0-9]{1,9}),"
_PREFILL_TARGETS = r"(?:prefill|num_batched_tokens)[ _]buckets: \[([0-9(), ]{1,20000})\]"
_FIRST_OF_A_PAIR = r"\(([0-9]{1,9}),"
_SECOND_OF_A_PAIR = r", ([0-9]{1,9})\)"
_ALONE_OR_FIRST = r"\b([0-9]{1,9})\b(?!\))"
_ONE_ROLE = r"Skipping \w{1,9} warmup \(kv_role=\w{1,20}, this is a (prefill|decode)-only server"
_RANK = r"\(Worker\w{0,20}_TP([0-9]{1,4})\w{0,20} pid="
_HUB_ENTRY = (
    r"cached configuration is available using.{0,100}?batch size = ([0-9]{1,9}), "
    r"sequence length = ([0-9]{1,9}), tp = ([0-9]{1,9}), dtype = ([\w.]*\w)"
)
_ECHO = r"non-default args: (.{0,20000})"
_ECHOED_KEYS = {
    "batch_size": "max_num_seqs",
    "sequence_length": "max_model_len",
    "tensor_parallel": "tensor_parallel_size",
    "dtype": "dtype",
}
# The echo leaves out a setting that has vLLM's default value.
_DEFAULTS = {"tensor_parallel": "1", "dtype": "auto"}
# Where two places give one setting, the lower value binds.
_IN_SERVER_INFO = (
    ("batch_size", "scheduler_config", "max_num_seqs"),
    ("batch_size", "scheduler_config", "max_num_active_seqs"),
    ("sequence_length", "model_config", "max_model_len"),
    ("tensor_parallel", "parallel_config", "tensor_parallel_size"),
    ("dtype", "model_config", "dtype"),
)


def nxdi_sources(log: Log, artifacts: Callable[[], Reading]) -> list[Source]:
    def traced() -> Reading:
        return _largest(log, "batch_size", _TRACED)

    return [
        Source("the token_generation_model's shape in the log", ("batch_size",), traced),
        Source("neuron_config.json in NEURON_COMPILED_ARTIFACTS", (*SHAPE, *BUCKETS), artifacts),
    ]


def native_sources(log: Log) -> list[Source]:
    def warmed_up() -> Reading:
        if role_in_a_transfer(log) == "prefill":
            raise NoEvidence("a server that only prefills builds no decode graph")
        targets = _largest(log, "batch_size", _DECODE_TARGETS, _FIRST_OF_A_PAIR)
        return targets or _largest(log, "batch_size", _WARMED_UP)

    def decode_lengths() -> Reading:
        longest = _largest(log, "sequence_length", _DECODE_TARGETS, _SECOND_OF_A_PAIR)
        return longest | _every(log, "decode_buckets", _DECODE_TARGETS, _SECOND_OF_A_PAIR)

    def prefill_lengths() -> Reading:
        return _every(log, "prefill_buckets", _PREFILL_TARGETS, _ALONE_OR_FIRST)

    def ranks() -> Reading:
        highest = _largest(log, "rank", _RANK)
        if not highest:
            return {}
        rank, line = highest["rank"]
        return {"tensor_parallel": (rank + 1, line)}

    decode_lines = "the decode warm-up lines in the log"
    return [
        Source(decode_lines, ("batch_size",), warmed_up),
        Source(decode_lines, ("sequence_length", "decode_buckets"), decode_lengths),
        Source("the prefill warm-up lines in the log", ("prefill_buckets",), prefill_lengths),
        Source("the Worker_TP<n> processes in the log", ("tensor_parallel",), ranks),
    ]


def role_in_a_transfer(log: Log) -> str | None:
    """The only graph, `prefill` or `decode`, that the native plugin built. None for both."""
    found = next(matches_in(log, _ONE_ROLE), None)
    return found[1] if found else None


def optimum_sources(log: Log, words: list[str]) -> list[Source]:
    """optimum logs the build that it picked, and then lets vLLM's own flags override that."""

    def from_hub_entry(name: str) -> Reading:
        entry = last_line(log, _HUB_ENTRY, *SHAPE)
        if not entry:
            return {}
        picked = str(normalise(name, entry[name][0]))
        # A script or an entrypoint may add flags that are not among the words.
        for given in _given_to_vllm(log, name):
            if given != picked:
                raise NoEvidence(f"it says {picked}, and `non-default args` shows {given}")
        return {name: entry[name]}

    where = "the `cached configuration is available` line"
    sources = []
    for name in SHAPE:
        flag = _overriding_flag(words, name)
        if flag:
            sources.append(Source(f"{where}, which {flag} overrides", (name,), dict))
        else:
            sources.append(Source(where, (name,), functools.partial(from_hub_entry, name)))
    return sources


def upstream_sources(client: Client, measured: Callable[[], Reading]) -> list[Source]:
    return [
        Source("GET /server_info?config_format=json", SHAPE, lambda: _server_info(client)),
        Source("the batch that forms under load", ("batch_size",), measured, intrusive=True),
    ]


def _largest(log: Log, name: str, pattern: str, number: str = "[0-9]+") -> Reading:
    """The largest number in the first group of any match of the pattern."""
    largest: Reading = {}
    for found in matches_in(log, pattern):
        for value in map(int, re.findall(number, found[1])):
            if not largest or value > largest[name][0]:
                largest[name] = (value, line_of(found))
    return largest


def _every(log: Log, name: str, pattern: str, number: str) -> Reading:
    """All the numbers in the first group of the pattern's last match."""
    reading: Reading = {}
    for found in matches_in(log, pattern):
        numbers = [int(text) for text in re.findall(number, found[1])]
        if numbers:
            reading[name] = (numbers, line_of(found))
    return reading


def _given_to_vllm(log: Log, setting: str) -> list[str]:
    """The values of a setting in vLLM's last echo of its arguments."""
    echo = last_line(log, _ECHO, "arguments")
    if not echo:
        return []
    arguments = str(echo["arguments"][0])
    values = re.findall(rf"'{_ECHOED_KEYS[setting]}': '?([\w.-]+)", arguments)
    # optimum always passes a length, so an echo without one is not the whole list.
    is_whole = "'max_model_len':" in arguments
    if not values and is_whole and setting in _DEFAULTS:
        return [_DEFAULTS[setting]]
    return [normalise(setting, value) for value in values]


def _overriding_flag(words: list[str], setting: str) -> str | None:
    """The one of vLLM's own flags that sets this, in any spelling that vLLM takes."""
    full_name = FLAGS[setting][0]
    for word in words:
        flag = word.partition("=")[0]
        if flag in (*OPTIMUM_FLAGS.values(), "--tensor-parallel-size"):
            continue  # optimum's own
        if flag == "-tp" and setting == "tensor_parallel":
            return flag
        # argparse takes any start of a name that is not also another's.
        if len(flag) > 3 and full_name.startswith(flag.replace("_", "-")):
            return flag
    return None


def _server_info(client: Client) -> Reading:
    """The configuration after the platform has had its say, unlike `non-default args`."""
    info = client.probe("/server_info?config_format=json", _SERVER_INFO_TIMEOUT).json()
    reading: Reading = {}
    for name, section, key in _IN_SERVER_INFO:
        try:
            value = info["vllm_config"][section][key]
            if value and (name not in reading or value < reading[name][0]):
                reading[name] = (value, f"vllm_config.{section}.{key} = {value}")
        except (TypeError, KeyError):
            continue
    return reading
