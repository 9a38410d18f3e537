"""Runs one case as a user's whole pytest run, and compares what comes out with its verdict."""

import os
import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from support import puppet, toolkit
from support.cluster import NAMESPACE, WITH_NODES
from support.images import PACKAGE, SYSTEM_PYTHON
from support.keepers import stop_keepers
from support.sagemaker import COMPONENT, NAME
from support.trees import make_tree
from verdicts.table import BLIND

from pytest_neuron import HTTPServer
from pytest_neuron.runtimes.kubernetes.nodes import SIMULATED
from pytest_neuron.simulator.host import install_programs

MODEL = "org/wanted"
SECRET = "made-up-0f3a9c41d7"
_PUPPET = Path(puppet.__file__).read_text()

_HEAD = """
import contextlib, dataclasses, http.client, urllib.parse

KEY_FILE = HERE / "key"
ENV = {env!r} | {{"VLLM_API_KEY": KEY_FILE.read_text()}}
SPEC = VLLM({model!r}, cores=1, batch_size=4, sequence_length=64, env=ENV, **{fields!r})
SCRIPT = {script!r}
ON_THE_TESTS_LEASE = {on_the_tests_lease!r}
pytestmark = [pytest.mark.neuron(**{marker!r}), {marks}]

def ask(url, path):
    '''Past the plugin, which must not learn anything from it.'''
    address = urllib.parse.urlsplit(url).netloc
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request("GET", path)
        return json.load(connection.getresponse())

def facts(server):
    return ask(server.url, "/facts")

def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

def die(server):
    known = facts(server)
    if known["how"] == "dies":
        with contextlib.suppress(OSError, http.client.HTTPException):
            ask(server.url, "/die")
        until(lambda: has_gone(known))

def has_gone(known):
{has_gone}

def check(server):
{body}
"""
_SCRIPT_HEAD = """
import os, sys
sys.path.append({folder!r})
import chip
KEY_FILE = {key_file!r}
"""
_PROCESS_HAS_GONE = """return not os.path.exists(f"/proc/{known['pid']}")"""
_CONTAINER_HAS_GONE = """
import docker
with contextlib.closing(docker.from_env()) as client:
    return not client.api.containers(filters={"id": known["host"]})
"""
_POD_HAS_GONE = f"""
from pytest_neuron.runtimes.kubernetes.connection import Connection
from pytest_neuron.runtimes.kubernetes.watch import PodState
with contextlib.closing(Connection({WITH_NODES!r}, {NAMESPACE!r})) as connection:
    named = "metadata.name=" + known["host"]
    pods = connection.call("GET", connection.path("pods"), fieldSelector=named)["items"]
    return all(PodState(pod).has_ended for pod in pods)
"""


@dataclass(frozen=True)
class Seen:
    """What a run showed to its user."""

    status: int
    output: str
    counts: dict[str, int]
    # By each test's name: its outcome, and the text of its failures or of its skip.
    outcomes: dict[str, str]
    reasons: dict[str, str]

    def assert_test(self, name, verdict):
        assert self.outcomes.get(name) == verdict.outcome
        text = self.output if verdict.outcome == "passed" else self.reasons[name]
        assert_says(text, verdict.words)

    def assert_verdict(self, verdict):
        self.assert_test("test_it", verdict)
        assert self.status == (1 if verdict.outcome == "failed" else 0)


def assert_says(text, patterns):
    missing = [pattern for pattern in patterns if not re.search(pattern, text)]
    assert not missing, text


class Trial:
    """One way and one case, in a folder and on a host of their own."""

    def __init__(self, request, way, case, once=False):
        """With `once`, only the first server misbehaves."""
        self._request = request
        self._runs = request.getfixturevalue("runs")
        self._folder = self._runs.pytester.path
        self._way = way
        self._case = case
        self._env = {"MISBEHAVE": case.misbehave, "PUPPET_FLAVOR": case.flavor}
        if once:
            self._env["MISBEHAVE_ONCE"] = str(self._folder / "has-misbehaved")
        self._fields = {"flavor": case.flavor}
        self._has_gone = _PROCESS_HAS_GONE
        self._flags = []
        self._is_on_gpus = case.host.startswith("p5")
        (self._folder / "key").write_text(SECRET)
        getattr(self, way.place)()

    # The places that a way can name.

    def on_the_host(self):
        self._choose_host()
        self._flags.append("--neuron-runtime=process")
        if self._case.host == BLIND:
            _install_puppet(self._folder)
            self._env["PATH"] = f"{self._folder}:{os.defpath}"
        else:
            # In the stand-in's place, so that the plugin makes its usual command.
            host = self._runs.folder / "state" / f"simulated-{self._case.host}"
            _install_puppet(install_programs(host) / self._case.flavor)

    def with_a_keeper(self):
        self.on_the_host()
        self._flags.append("--neuron-keep")
        self._request.addfinalizer(stop_keepers)

    def after_an_earlier_run(self):
        """That run has no marker arguments and asks nothing, so it leaves what it can."""
        self.with_a_keeper()
        self._write(self._way.source, body="pass", marker={})
        self._runs.pytester.runpytest(*self._flags, *self._case.flags)

    def attached(self):
        self._flags.append(f"--neuron-attach=vllm={self._start_elsewhere().url}")

    def in_an_endpoint(self, path=""):
        sagemaker = self._request.getfixturevalue("sagemaker")
        model = puppet.OTHER_MODEL if self._case.misbehave == "other-model" else MODEL
        sagemaker.host(self._start_elsewhere(), SM_ON_MODEL=model, VLLM_API_KEY=SECRET)
        self._flags.append(f"--neuron-attach=vllm=sagemaker://{NAME}{path}")

    def in_a_component(self):
        self._request.getfixturevalue("sagemaker").component = {}
        self.in_an_endpoint(f"/{COMPONENT}")

    def _start_elsewhere(self):
        self._choose_host()
        command = [_install_puppet(self._folder), "serve", MODEL, "--no-enable-prefix-caching"]
        command += ["--host={host}", "--port={port}"]
        spec = HTTPServer(command, cores=1, env=self._env | {"VLLM_API_KEY": SECRET})
        return self._request.getfixturevalue("harness").launch(spec)

    def in_docker(self):
        self._choose_host()
        self._flags.append("--neuron-runtime=docker")
        self._fields["image"] = self._image()
        self._has_gone = _CONTAINER_HAS_GONE

    def through_the_toolkit(self):
        self.in_docker()
        engine, monkeypatch = map(self._request.getfixturevalue, ("engine", "monkeypatch"))
        root = self._runs.folder / "state" / f"simulated-{self._case.host}" / "root"
        self._env |= toolkit.install(root, engine, monkeypatch)

    def on_a_cluster(self):
        cluster = self._request.getfixturevalue("cluster")
        cluster.patch_node({"metadata": {"labels": {SIMULATED: "true"}}})
        if self._case.host == BLIND:
            cluster.set_driver("3.0.1.0")
        self._flags += cluster.flags(WITH_NODES)
        if self._is_on_gpus:
            self._flags.append("--neuron-accelerator=nvidia")
        self._fields["image"] = cluster.load(self._image())
        self._has_gone = _POD_HAS_GONE

    def _choose_host(self):
        folder = self._runs.folder
        if self._case.host == BLIND:
            root = make_tree(folder / "blind", counters=False)
            self._flags.append(f"--neuron-root={root}")
        else:
            self._flags.append(f"--neuron-sim={self._case.host}")
        self._flags += [f"--neuron-state-dir={folder}/state", f"--neuron-cache-dir={folder}/cache"]

    def _image(self):
        images = self._request.getfixturevalue("images")
        files = {"/usr/local/bin/vllm": f"#!{SYSTEM_PYTHON} -u\n{_PUPPET}"}
        if self._is_on_gpus:
            return images.for_gpus(images.derive(images.imitation("upstream"), files))
        return images.derive(images.imitation("nxdi"), files)

    # The run.

    def _write(self, source, body, marker, marks=""):
        script = _SCRIPT_HEAD.format(
            folder=str(PACKAGE / "simulator"), key_file=str(self._folder / "key")
        )
        head = _HEAD.format(
            env=self._env,
            model=MODEL,
            fields=self._fields,
            script=f"{script}{self._case.script}",
            on_the_tests_lease=self._way.on_the_tests_lease,
            marker=marker,
            marks=marks,
            has_gone=_indented(self._has_gone),
            body=_indented(body),
        )
        self._runs.write(head + self._case.earlier_test + textwrap.dedent(source))

    def run(self, *flags, marks="", more_source="", apart=False):
        """`marks` go on every test. Whatever the run does, it must not show the secret."""
        case = self._case
        source = textwrap.dedent(self._way.source) + textwrap.dedent(more_source)
        self._write(source, case.body, case.marker, marks)
        pytester = self._runs.pytester
        run = pytester.runpytest_subprocess if apart else pytester.runpytest
        files = ["--junitxml=junit.xml", "--neuron-report=report.json", "--neuron-log-dir=logs"]
        result = run(*self._flags, *files, "--tb=short", *case.flags, *flags)
        output = f"{result.stdout}\n{result.stderr}"

        assert SECRET not in output
        written = [self._folder / "junit.xml", self._folder / "report.json"]
        written += [path for path in self._folder.glob("logs/**/*") if path.is_file()]
        assert [path for path in written if SECRET in path.read_text()] == []
        outcomes, reasons = _read_junit(self._folder / "junit.xml")
        return Seen(result.ret, output, result.parseoutcomes(), outcomes, reasons)


def _install_puppet(folder):
    program = folder / "vllm"
    head = f"#!{sys.executable} -ISu\nimport sys\nsys.path.append({str(PACKAGE.parent)!r})\n"
    program.write_text(head + _PUPPET)
    program.chmod(0o755)
    return str(program)


def _indented(statements):
    return textwrap.indent(textwrap.dedent(statements).strip(), "    ")


def _read_junit(path):
    """A test that fails in two phases is there twice."""
    outcomes = {}
    reasons = {}
    for test in ElementTree.parse(path).iter("testcase"):
        name = test.get("name")
        outcomes.setdefault(name, "passed")
        reasons.setdefault(name, "")
        for entry in test:
            if entry.tag in ("failure", "error"):
                outcomes[name] = "failed"
                reasons[name] += f"{entry.text}\n"
            elif entry.tag == "skipped" and outcomes[name] == "passed":
                outcomes[name] = "skipped"
                reasons[name] += f"{entry.get('message')}\n"
    return outcomes, reasons
