"""The terminal's account of the hosts, the servers and where the cores' time went."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pytest_neuron.core.records import HostRecord, Report, ServerRecord, accelerator_on
from pytest_neuron.gate.report import TEMPORARY
from pytest_neuron.gate.usage import shares
from pytest_neuron.plugin.progress import clock
from pytest_neuron.util.files import aligned, printable, shorten
from pytest_neuron.util.ranges import format_ids, name_ids

_MOST_ROWS = 40
_LATER_HEADINGS = ["load", "batch asked", "selected", "cache", "release"]


def name_type(host: HostRecord) -> str:
    if not host["instance_type"]:
        return f"no {accelerator_on(host).title} hardware"
    if host["simulated"]:
        return f"SIMULATED {host['instance_type']}"
    return str(host["instance_type"])


def describe_host(host: HostRecord) -> str:
    if not host["instance_type"]:
        return name_type(host)
    if not (host["devices"] or host["driver_version"]):
        return f"{name_type(host)}, in {host['name']}"
    accelerator = accelerator_on(host)
    facts = [
        name_type(host),
        f"driver {host['driver_version'] or 'unknown'}",
        name_ids(accelerator.device, host["devices"]),
        name_ids(accelerator.core, host["cores"]),
    ]
    # For GPUs the last two are the same.
    return ", ".join(dict.fromkeys(facts))


def write(terminal: Any, report: Report, remarks: list[str], path: Path | None) -> None:
    failures = [*report["leaks"], *report["problems"]]
    if not (failures or report["warnings"] or report["timeline"] or report["servers"] or path):
        return
    title = "neuron"
    if report["simulated"]:
        title += " (SIMULATED: not a hardware result)"
    terminal.section(title)
    lines = _overview(report, everything=terminal.verbosity > 0)
    lines += remarks
    not_judged = [text for test in report["tests"] for text in test["not_judged"] or ()]
    lines += [f"not judged: {text}" for text in dict.fromkeys(not_judged)]
    if path and path.name != TEMPORARY:
        lines.append(f"report: {path}")
    for line in lines:
        terminal.write_line(printable(line))
    for warning in report["warnings"]:
        terminal.write_line(printable(f"warning: {warning}"), yellow=True)
    for failure in failures:
        terminal.write_line(printable(f"FAILED: {failure}"), red=True, bold=True)


def _overview(report: Report, everything: bool) -> list[str]:
    has_several_hosts = len(report["hosts"]) > 1
    noun = accelerator_on(*report["hosts"]).core
    lines = []
    for host in report["hosts"]:
        line = describe_host(host)
        if has_several_hosts:
            line = f"{host['name']}: {line}"
        lines.append(line)

    servers = report["servers"]
    shown = servers
    if not everything:
        reused = [server for server in servers[_MOST_ROWS:] if server["age_seconds"] is not None]
        shown = servers[:_MOST_ROWS] + reused
    if shown:
        headings = ["server", f"{noun}s", *_LATER_HEADINGS]
        lines += aligned([headings, *(_row(server, has_several_hosts) for server in shown)])
    if len(shown) < len(servers):
        lines.append(f"and {len(servers) - len(shown)} more; -v shows all")

    used = shares(report)
    if used:
        parts = ", ".join(f"{name} {share:.0%}" for name, share in used.shares.items())
        lines.append(f"{noun} time over {clock(used.seconds)}: {parts}")
    return lines


def _row(server: ServerRecord, with_host: bool) -> list[str]:
    cores = format_ids(server["cores"])
    if with_host:
        cores = f"{server['host']}:{cores}"
    return [
        shorten(server["name"], 44),
        cores or "-",
        _load(server),
        str(server["asked"].get("batch_size", "-")),
        _selected_batch(server),
        server["cache"] or "-",
        _release(server),
    ]


def _load(server: ServerRecord) -> str:
    if server["url"] and not server["diagnosis"]:
        return "attached"
    if server["reused"] and not server["diagnosis"]:
        return f"reused ({_age(server['age_seconds'] or 0)} old)"
    if server["load_seconds"] is not None:
        return clock(server["load_seconds"])
    if server["diagnosis"]:
        return server["diagnosis"]["cause"] or "failed"
    return "stopped"


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def _release(server: ServerRecord) -> str:
    if server["kept_as"]:
        return "kept"
    if server["reused"] and server["kind"] == "job" and not server["cores"]:
        return "-"
    return server["release"] or "not checked"


def _selected_batch(server: ServerRecord) -> str:
    text = str(server["selected"].get("batch_size", "-"))
    cap = (server["caps"] or {}).get("batch_size")
    if cap:
        text += f" (cap {cap})"
    return text
