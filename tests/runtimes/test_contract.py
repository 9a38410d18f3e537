"""What `serving` may expect of any runtime. A new runtime joins the `place` fixture."""

import contextlib
import dataclasses
import os
import re
import sys
import threading

import pytest
import requests
from support.cluster import SMALL
from support.fake_runtime import KILLED, TERMINATED, FakeRuntime

from pytest_neuron.core.log import Log
from pytest_neuron.core.values import Need
from pytest_neuron.errors import EngineError
from pytest_neuron.util.redaction import Redactor

PROGRAM = """
import http.server, os, signal, sys
act, host, number = sys.argv[1:]
print("greeting", os.environ.get("GREETING"), flush=True)
print("cores", os.environ.get("NEURON_RT_VISIBLE_CORES"), file=sys.stderr, flush=True)
if act == "exit":
    sys.exit(int(number))
if act == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
server = http.server.HTTPServer((host, int(number)), http.server.SimpleHTTPRequestHandler)
print("listening", flush=True)
server.serve_forever()
"""


def play_the_program(workload):
    """What `PROGRAM` does, for the runtime that can't run it."""
    launch = workload.launch
    if launch.command[0] != "python":
        raise EngineError(f"{launch.command[0]}: command not found")
    act, _, number = launch.command[-3:]
    workload.say(f"greeting {launch.env.get('GREETING')}")
    workload.say(f"cores {launch.env.get('NEURON_RT_VISIBLE_CORES')}")
    if act == "exit":
        workload.end(int(number))
        return
    workload.ignores_signals = act == "stubborn"
    workload.serve()
    workload.say("listening")


@dataclasses.dataclass
class Started:
    workload: object
    launch: object
    log: Log
    # Set by `on_end`, which also notes the log as it then stood.
    ended: threading.Event
    log_at_the_end: list

    def wait_for(self, text):
        assert self.log.wait_for(re.compile(text), 120, lambda: False)


class Place:
    """One runtime, with a lease and the way to run Python in it."""

    def __init__(self, harness, image, python, cleanup):
        self.runtime = harness.backend.allocator.runtime
        self._folder = harness.settings.log_dir
        self._allocation = harness.lease(2).allocation
        self._image = self.runtime.image(image, 60, lambda text: None)
        self._python = python
        self._cleanup = cleanup
        harness.backend.allocator.declare_runtime(self.runtime.address)
        self.tag = self._allocation.id
        cleanup.callback(self.runtime.sweep, self.tag, 0)

    def prepare(self, act, code=None):
        portion = self._allocation.portion(Need(1), "it", self._image is not None)
        self._cleanup.callback(self._allocation.withdraw, portion)
        launch = self.runtime.prepare(portion.tag, self._image, portion.devices)
        self._cleanup.callback(launch.discard)
        number = launch.port(8000) if code is None else code
        launch.command = [self._python, "-c", PROGRAM, act, launch.listen_on, str(number)]
        return launch

    def start(self, launch):
        log = Log(self._folder / launch.tag / "log", Redactor())
        ended = threading.Event()
        seen = []

        def on_end(exit):
            seen.append(log.text())
            ended.set()

        workload = self.runtime.start(launch, log, on_end)
        self._cleanup.callback(workload.stop, 0, 30)
        return Started(workload, launch, log, ended, seen)

    def serve(self, act="serve"):
        started = self.start(self.prepare(act))
        started.wait_for("listening")
        return started


@pytest.fixture(
    params=[
        "fake",
        "process",
        "docker",
        pytest.param("kubernetes", marks=pytest.mark.cluster),
        pytest.param("kubernetes", marks=pytest.mark.cluster(dra=SMALL), id="dra"),
    ]
)
def place(request, harness_for):
    image = None
    python = sys.executable
    settings = {"runtime": "process"}
    if request.param == "docker":
        image = request.getfixturevalue("images").bare
        settings = {"runtime": "docker"}
    if request.param == "kubernetes":
        cluster = request.getfixturevalue("cluster")
        image = cluster.bare
        settings = cluster.settings()
    if image:
        python = "python3"
    harness = harness_for(**settings)
    if request.param == "fake":
        harness.use_runtime(FakeRuntime(play_the_program))
        python = "python"
    with contextlib.ExitStack() as cleanup:
        yield Place(harness, image, python, cleanup)


def status_of(started):
    endpoint = started.workload.endpoint(started.launch.ports[0])
    assert endpoint.host == "127.0.0.1"
    with requests.Session() as session:
        session.trust_env = False
        return session.get(endpoint.url, timeout=60).status_code


def test_an_exit_is_told_once_with_its_code_and_after_the_whole_log(place):
    started = place.start(place.prepare("exit", code=3))
    assert started.workload.wait(120).code == 3
    assert started.workload.has_ended
    (log,) = started.log_at_the_end
    # A cluster pins every pod by itself.
    cores = 0 if place.runtime.queues_for_cores else None
    assert sorted(log.splitlines()) == [f"cores {cores}", "greeting None"]


def test_variables_and_pins_arrive_as_they_stand(place):
    launch = place.prepare("exit", code=0)
    launch.env["GREETING"] = "it's $(odd) 日本"
    launch.pin()
    started = place.start(launch)
    assert started.workload.wait(120).code == 0
    assert "greeting it's $(odd) 日本\n" in started.log.text()
    assert f"cores {launch.devices.cores_seen[0]}\n" in started.log.text()


def test_a_running_workload_answers_on_loopback_and_shows_its_files(place):
    launch = place.prepare("serve")
    launch.files["note"] = "text"
    started = place.start(launch)
    started.wait_for("listening")
    workload = started.workload
    assert workload.wait(0) is None
    assert status_of(started) == 200
    assert workload.listens_alone(launch.ports[0]) is True
    assert workload.read_file(f"{launch.workspace}/note") == b"text"
    assert workload.read_file(f"{launch.workspace}/absent") is None
    commands = workload.processes()
    assert commands is None or any("serve" in command for command in commands.values())
    assert os.getpid() not in (commands or {})


@pytest.mark.parametrize(
    ("act", "grace", "code"),
    [("serve", 60, TERMINATED), ("serve", 0, KILLED), ("stubborn", 0.05, KILLED)],
)
def test_a_stop_asks_then_kills_and_can_be_repeated(place, act, grace, code):
    started = place.serve(act)
    assert started.workload.stop(grace, 30) is None
    assert started.workload.wait(60).code == code
    assert not started.workload.processes()
    assert started.workload.stop(grace, 30) is None
    assert len(started.log_at_the_end) == 1


def test_a_sweep_ends_what_is_under_its_tag_and_nothing_else(place):
    first = place.serve()
    second = place.serve()
    assert place.runtime.sweep(first.launch.tag, 0) is None
    assert first.ended.wait(60)
    assert status_of(second) == 200
    assert place.runtime.sweep(place.tag, 0) is None
    assert second.ended.wait(60)


def test_a_missing_program_is_named(place):
    launch = place.prepare("serve")
    launch.command = ["no-such-program"]
    try:
        started = place.start(launch)
    except EngineError as error:
        said = str(error)
    else:
        assert started.workload.wait(120).code not in (0, None)
        said = started.log.text()
    assert "no-such-program" in said
