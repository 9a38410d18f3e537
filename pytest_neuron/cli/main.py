"""Reads the command line, runs a command, and prints its outcome as text or JSON."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from pytest_neuron.cli.outcome import CANT_JUDGE, Outcome
from pytest_neuron.errors import NeuronError
from pytest_neuron.util.files import printable

_HOST_OPTIONS = (
    "accelerator",
    "sim",
    "root",
    "state-dir",
    "devices",
    "cores",
    "runtime",
    "ignore-evidence",
)
_CLUSTER_OPTIONS = ("kube-context", "kube-namespace", "kube-template")
_HOST_OPTIONS_FOR_DOCTOR = ("cache-dir", "lease-timeout", "load-timeout", "release-timeout")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pytest-neuron",
        epilog="Each command exits 0 when all is well, 1 on a finding, and 2 when it can't judge.",
    )
    parser.add_argument("--version", action="version", version=version("pytest-neuron"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, home: str, text: str, options: Sequence[str] = ()
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(home=home)
        added.add_argument("--json", action="store_true", help="print JSON")
        for option in options:
            variable = f"PYTEST_NEURON_{option.upper().replace('-', '_')}"
            added.add_argument(
                f"--neuron-{option}",
                action="append",
                metavar="VALUE",
                help=f"as for pytest; also {variable}",
            )
        return added

    doctor = command(
        "doctor",
        "doctor",
        "check that this host can run Neuron tests",
        (*_HOST_OPTIONS, *_HOST_OPTIONS_FOR_DOCTOR, *_CLUSTER_OPTIONS),
    )
    doctor.add_argument(
        "--image", help="also hold a core from this image, to try the plugin's assumptions"
    )
    command("status", "cores", "show who holds each core, and who waits", _HOST_OPTIONS)
    reap = command(
        "reap", "cores", "clean up after dead runs, and look at blocked cores again", _HOST_OPTIONS
    )
    reap.add_argument("-n", "--dry-run", action="store_true", help="only say what would be done")
    reap.add_argument(
        "--forget",
        metavar="CORES",
        help="unblock these cores (ids, or all) without seeing them free",
    )
    _declare_check(
        command(
            "check",
            "check",
            "run the stock checks on a model, a compose file, a manifest or a URL",
            (*_HOST_OPTIONS, *_HOST_OPTIONS_FOR_DOCTOR, *_CLUSTER_OPTIONS),
        )
    )
    _declare_prune(
        command(
            "prune",
            "caches",
            "remove the compile caches and job outputs that have not been used for a time",
            ("cache-dir", "sim", "root", "state-dir"),
        )
    )
    _declare_logs(command("logs", "kept", "print the log of one of your kept servers"))
    _declare_stop(command("stop", "kept", "stop your kept servers, and check their release"))
    diagnose = command("diagnose", "diagnose", "name the cause of a failed start")
    diagnose.add_argument(
        "log", nargs="?", default="-", help="a saved log; default: standard input"
    )
    _declare_compare(command("compare", "compare", "judge a candidate's run against a baseline's"))
    _declare_report(command("report", "compare", "write a run as one HTML page"))
    _declare_gate(command("gate", "gate", "run a suite on two sets of images, and judge them"))
    _declare_bisect(
        command("bisect", "bisect", "find the image or the packages that turned the gate red")
    )
    _declare_bundle(command("bundle", "bundle", "pack a draft of a bug report, with its evidence"))
    return parser


def _declare_check(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Arguments after -- go to pytest."
    add = parser.add_argument
    add("target", metavar="TARGET", help="vllm, tgi or torchserve; or a file, a folder or a URL")
    add("name", nargs="?", metavar="NAME", help="the model; or a file's service or workload")
    add("--only", action="append", metavar="CHECKS", help="such as answers,lengths")
    for name in ("cores", "devices"):
        add(f"--{name}", metavar="N", help="how many to lease, or ids such as 4-5")
    for name in ("batch-size", "sequence-length", "tensor-parallel"):
        add(f"--{name}", type=int, metavar="N", help="as in a spec")
    for name in ("dtype", "flavor", "image", "model"):
        add(f"--{name}", help="as in a spec")
    add("--args", metavar="WORDS", help="for the server, as in --args='--seed 1'")
    add("--env", action="append", metavar="NAME=VALUE", help="a variable; repeatable")
    add("--volume", action="append", metavar="PATH:TARGET", help="a mount; repeatable")
    add(
        "--kind",
        choices=("vllm", "tgi", "torchserve", "openai", "http"),
        help="what a file or a URL serves",
    )
    add("--ignore", action="append", metavar="KEY", help="a part of the file to run without")
    add("--entry", metavar="SERVICE", help="the service of a compose file that takes requests")
    add("--api-key-env", metavar="NAME", help="the variable that holds the server's key")
    add("--path", help="where requests go, if not to the usual route")
    add("--data", type=Path, metavar="FILE", help="the body of a request of your own")


def _declare_prune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--older-than", metavar="AGE", required=True, help="such as 14d or 12h")
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would be done")


def _declare_logs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="as the summary and status show it")
    parser.add_argument("-f", "--follow", action="store_true", help="go on as the log grows")


def _declare_stop(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="as the summary shows it")
    parser.add_argument("--all", action="store_true", help="stop every one")


def _declare_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write a job summary")
    _declare_judging(parser)


def _declare_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path)
    parser.add_argument("--base", type=Path, help="also compare with this run")
    parser.add_argument("-o", "--output", type=Path, metavar="PAGE", required=True)
    _declare_judging(parser)


def _declare_gate(parser: argparse.ArgumentParser) -> None:
    for side in ("baseline", "candidate"):
        parser.add_argument(
            f"--{side}",
            action="append",
            default=[],
            metavar="NAME=IMAGE",
            help=f"an image of the {side}, as for --neuron-image; repeatable",
        )
    _declare_judging(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("neuron-gate"),
        metavar="DIR",
        help="gets the reports, logs, summary.md and report.html; default: neuron-gate",
    )
    parser.add_argument(
        "--step",
        choices=("baseline", "candidate", "judge"),
        help="do only this step, and measure nothing again",
    )
    parser.add_argument("pytest_args", nargs="*", metavar="PYTEST_ARGS", help="these follow --")


def _declare_bisect(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits 0 when it has found the culprit, and 2 when it can't tell."
    add = parser.add_argument
    add("--good", action="append", required=True, metavar="NAME=IMAGE", help="as gate's baseline")
    add("--bad", action="append", required=True, metavar="NAME=IMAGE", help="as gate's candidate")
    search = parser.add_mutually_exclusive_group(required=True)
    search.add_argument(
        "--between",
        action="append",
        default=[],
        metavar="IMAGE",
        help="an image between the two; repeat it, from the oldest to the newest",
    )
    search.add_argument(
        "--packages", action="store_true", help="search the packages that differ between the two"
    )
    add("--policy", type=Path, metavar="FILE", help="limits and accepted changes")
    add(
        "--out",
        type=Path,
        default=Path("neuron-bisect"),
        metavar="DIR",
        help="gets each trial's reports and logs; default: neuron-bisect",
    )
    add("pytest_args", nargs="*", metavar="PYTEST_ARGS", help="these follow --")


def _declare_bundle(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a gate's folder, or a run's report")
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("neuron-bundle.tar.gz"),
        metavar="FILE",
        help="the archive to write; default: neuron-bundle.tar.gz",
    )


def _declare_judging(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", type=Path, metavar="FILE", help="limits and accepted changes")
    parser.add_argument("--history", type=Path, metavar="DIR", help="a folder of earlier reports")


def _parse(words: list[str]) -> argparse.Namespace:
    if words[:1] != ["check"]:
        return _parser().parse_args(words)
    # argparse would take pytest's first word for the NAME that was left out.
    end = [*words, "--"].index("--")
    arguments = _parser().parse_args(words[:end])
    arguments.pytest_args = words[end + 1 :]
    return arguments


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if words is None else words))
    try:
        outcome: Outcome = getattr(
            import_module(f"pytest_neuron.cli.{arguments.home}"), arguments.command
        )(arguments)
    except KeyboardInterrupt:
        return CANT_JUDGE
    except Exception as error:
        # Python's own exit code would be 1, which here means a finding.
        if not isinstance(error, NeuronError | OSError):
            traceback.print_exc()
        message = str(error) or type(error).__name__
        print(f"pytest-neuron: {printable(message)}", file=sys.stderr)
        outcome = Outcome(CANT_JUDGE, "", {"error": message})
    text = json.dumps(outcome.data, indent=2) if arguments.json else printable(outcome.text)
    try:
        if text:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return outcome.exit_code
