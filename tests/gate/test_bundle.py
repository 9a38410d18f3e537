"""`pytest-neuron bundle`."""

import io
import json
import os
import re
import signal
import stat
import subprocess
import tarfile
from pathlib import Path

import pytest
from support.reports import BATCH, FORMAT_1, fail, give_log, slow_down, timings
from support.trees import write

from pytest_neuron import TGI
from pytest_neuron.cli.main import main
from pytest_neuron.gate.bundle import contents
from pytest_neuron.gate.report import save
from pytest_neuron.hardware.neuron.neuron_ls import without_arguments

FIELDS = [
    "Describe the bug",
    "Model Name",
    "Describe the workload type",
    "Instance Type",
    "Release version",
    "Reproduction Steps",
    "Regression Issue",
    "Possible Solution",
    "Logs/Context/Additional Information",
]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bundled(source, capture):
    """The archive's files, without the launch's folder in their names, and what was printed."""
    capture.readouterr()
    assert main(["bundle", str(source), "-o", "out/bug.tar.gz"]) == 0
    assert stat.S_IMODE(os.stat("out/bug.tar.gz").st_mode) == 0o600
    with tarfile.open("out/bug.tar.gz") as archive:
        assert all(one.isfile() and not one.uname for one in archive)
        files = {one.name: archive.extractfile(one).read().decode() for one in archive}
    short = {
        re.sub(r"^neuron-bundle/|[^/]+-[0-9a-f]{12}[0-9.]+/", "", name): name for name in files
    }
    return {name: files[full] for name, full in short.items()}, capture.readouterr().out


@pytest.fixture
def log(new, tmp_path):
    """That of a failed run, whose report is run/new.json."""
    path = give_log(new, tmp_path / "run", "new")
    fail(new)
    save(tmp_path / "run/new.json", new)
    return path


def test_a_host_s_fault_is_no_regression_though_the_baseline_worked(base, new, capsys):
    fail(new, category="infrastructure")
    save(Path("baseline.json"), base)
    save(Path("candidate.json"), new)
    draft = bundled(".", capsys)[0]["issue.md"]
    assert "- [ ] This issue" in draft
    assert "The last release known to be good is" in draft


def test_a_run_s_bundle_has_the_template_s_fields_and_lists_its_files(log, capsys):
    log.write_text("loading\nERROR NRT:nrt_infodump NRT version: 2.33\n")
    write(log.parent, "compiler/1/graph.hlo", "a graph")
    files, said = bundled("run/new.json", capsys)
    assert re.findall("(?m)^### (.*)", files["issue.md"]) == FIELDS
    assert "- [ ] This issue" in files["issue.md"]
    assert files["run/infodump.txt"] == "ERROR NRT:nrt_infodump NRT version: 2.33\n"
    assert files["run/infodump.txt"] in files["issue.md"]
    assert all(f"{os.path.basename(name)}\n" in said for name in files)
    assert "the graphs show the model's structure" in said
    assert "neuron-ls.json: the run saved none" in said


def test_what_the_run_did_not_know_is_masked(log, new, capsys, monkeypatch):
    monkeypatch.setenv("LATER_TOKEN", "SEKRIT_of_ours")
    log.write_text("SEKRIT_of_ours, SEKRIT-image, SEKRIT-flag, eos_token=<|end|>\n")
    write(log.parent, "serve.sh", "#!/bin/sh\nIMAGE_API_KEY=SEKRIT-image x --api-key SEKRIT-flag")
    write(log.parent, "compiler/1/graph.hlo", "\0SEKRIT-image\0")
    new["tests"][BATCH] |= {
        "id": "a.py::t[SEKRIT-id]",
        "message": "x" * 470 + " SEKRIT_of_ours" * 3,
    }
    save(Path("run/new.json"), new)
    files, said = bundled("run/new.json", capsys)
    assert "SEK" not in json.dumps(files) + said
    assert files["run/server.log"] == "***, ***, ***, eos_token=<|end|>\n"
    assert "graph.hlo: it holds a secret" in said


def test_only_the_run_s_own_plain_files_are_packed(log, tmp_path, capsys):
    write(tmp_path, "theirs/command.txt", "a stranger's")
    write(log.parent, "compiler/1/model.safetensors", "weights")
    write(log.parent, "notes.txt", "the user's")
    log.with_name("serve.sh").symlink_to(tmp_path / "theirs/command.txt")
    (log.with_name("compiler") / "2").symlink_to(tmp_path / "theirs")
    os.mkfifo(log.with_name("requests.sh"))
    log.unlink()
    files, said = bundled("run/new.json", capsys)
    assert set(files) - {"run/packages.txt"} == {"issue.md"}
    assert "serve.sh: it is a link" in said
    assert "requests.sh: it is not a plain file" in said
    assert "server.log: No such file" in said


@pytest.mark.parametrize("how", ["outside", "dots", "no id", "link"])
def test_a_path_in_a_report_leads_to_no_stranger_s_file(log, new, tmp_path, capsys, how):
    theirs = tmp_path / "theirs-"
    write(theirs, "server.log", "a stranger's")
    server = new["servers"][0]
    server["log"] = f"{log.parent}/../../../theirs-/server.log"
    if how == "outside":
        server["log"] = str(theirs / "server.log")
    elif how == "no id":
        server["id"] = new["tests"][BATCH]["servers"][0] = ""
    elif how == "link":
        server["log"] = f"{tmp_path}/x-{server['id']}/server.log"
        Path(server["log"]).parent.symlink_to(theirs)
    save(Path("run/new.json"), new)
    files, said = bundled("run/new.json", capsys)
    assert "stranger" not in json.dumps(files)
    assert "its folder is gone, or is not this run's" in said


def test_huge_files_are_cut_or_left_out(log, capsys, monkeypatch):
    monkeypatch.setattr(contents, "LONGEST_TEXT_MB", 2)
    log.write_text("first\n" + "a long line\n" * 300_000 + "last\n")
    write(log.parent, "compiler/1/graph.hlo", "")
    os.truncate(log.with_name("compiler") / "1/graph.hlo", 50 << 30)
    files, said = bundled("run/new.json", capsys)
    lines = dict.fromkeys(files["run/server.log"].splitlines())
    assert list(lines) == ["first", "a long line", "[the middle of this file is left out]", "last"]
    assert "graph.hlo: its 51200 MB would take the bundle past" in said


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([str(FORMAT_1)], "nothing to file"),
        (["run"], "has no candidate.json"),
        (["absent.json"], "can't read the run report"),
        (["run/new.json", "-o", "run/new.json"], "must end in .tar.gz"),
        (["run/new.json", "-o", "run/new.json/a.tar.gz"], "can't write"),
    ],
)
@pytest.mark.usefixtures("log")
def test_bad_input_is_refused(capsys, words, complaint):
    assert main(["bundle", *words]) == 2
    assert complaint in capsys.readouterr().err
    assert not list(Path().rglob("*.gz"))


def test_an_earlier_release_s_gate_and_report_are_read(capsys):
    for source in ("second-release", "report-first-release.json"):
        files, _ = bundled(FORMAT_1.with_name(source), capsys)
        assert "TODO: the run saved no command" in files["issue.md"]


def test_other_people_s_arguments_are_not_in_the_list_of_devices():
    listing = '[{"neuron_processes": [{"pid": 7, "command": "vllm serve --key abc"}]}, {}]'
    assert json.loads(without_arguments(listing))[0]["neuron_processes"][0]["command"] == "vllm"


SERVER = """
import http.server, json, os, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        assert self.headers["Authorization"] == f"Bearer {sys.argv[3]}"
        self.do_GET()
        self.wfile.write(body)
        if os.environ["SDK"] == "next" and body.startswith(b"odd"):
            raise KeyError("lm_head")
        self.wfile.write(b"!")

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
SUITE = r"""
SDK = os.environ["SDK"]
COMMAND = [sys.executable, str(HERE / "server.py"), "{port}", "--api-key", "SEK" + "RIT-key"]
OWN = HTTPServer(COMMAND, ready_path="/", env={"SDK": SDK}, api_key=COMMAND[-1])

@pytest.mark.neuron_server(VLLM("m", env=fault("garbage" * (SDK == "next"))))
def test_answers(neuron_server):
    neuron_server.record_outputs(["It's one", "Two"])

@pytest.mark.neuron_server(OWN)
def test_own(neuron_server):
    for body in ("plain", "odd 'it' \\n $(x)\n", "later"):
        assert neuron_server.post("/a", data=body).text == f"{body}!"
"""
CONFTEST = """
import os

def pytest_configure(config):
    os.environ["SDK"] = config.getoption("--neuron-image")[0].partition("=")[2]
"""


@pytest.mark.slow
def test_from_a_red_gate_to_a_reproduction_that_works(runs, capfd):
    runs.write(SUITE)
    runs.pytester.makeconftest(CONFTEST)
    runs.pytester.makepyfile(server=SERVER)
    Path("policy.yaml").write_text("accept: [{test: '*', change: drift, reason: known}]")
    gate = ["gate", "--baseline=vllm=today", "--candidate=vllm=next"]
    assert main([*gate, "--", "-n1", "--neuron-reorder=false", *runs.flags]) == 1
    evidence = capfd.readouterr().out.rpartition("\nEvidence\n")[2]
    assert re.search("error: +KeyError: 'lm_head'", evidence)
    assert len(re.findall("(?:baseline|candidate): +neuron-gate/.*/server.log", evidence)) == 4

    # The policy has a say in what is filed, and the folder may have moved.
    assert main([*gate, "--step=judge", "--policy=policy.yaml"]) == 1
    Path("neuron-gate").rename("download")
    files, _ = bundled("download", capfd)
    draft = files["issue.md"]
    assert ("(drift)" in draft, "- [x] This issue" in draft) == (False, True)
    assert "SEKRIT" not in json.dumps(files)
    assert json.loads(files["baseline/neuron-ls.json"])[0]["instance_type"] == runs.sim

    serve, request = re.findall("(?s)```sh\n(.*?)\n```", draft)
    with subprocess.Popen(
        ["sh", "-c", serve], stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as server:
        try:
            reply = subprocess.run(["sh", "-c", request], capture_output=True, timeout=300)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
        assert reply.stdout == b"odd 'it' \\n $(x)\n"
        assert "KeyError: 'lm_head'" in server.stderr.read()

    Path("download/verdict.json").unlink()
    policy_free = bundled("download", capfd)[0]["issue.md"]
    assert "(drift)" in policy_free
    # Its test comes first, and the request is one whose answer changed.
    assert """"prompt": "It'"'"'s one""" in policy_free


def test_a_slowdown_s_request_is_its_own_benchmark_s(harness_for, base, new, tmp_path, capsys):
    harness = harness_for(report=tmp_path / "unused.json", keeps_every_log=True)
    server = harness.launch(TGI("m"))
    for prompt in ("timed", "another"):
        server.benchmark(prompt, max_tokens=1, requests=1, warmup=0, headers={"X-Api-Key": "abc"})
    server.post("/generate", data=io.BytesIO(b"a file"))
    server.stop()
    script = harness.supervisor.log.path.with_name("requests.sh").read_text()
    assert "# Left out: a request for '/generate'" in script

    work = harness.emitted("BenchmarkRan")[0].record["work"]
    timings(base)["work"] = timings(new)["work"] = work
    slow_down(new, 3)
    give_log(new, tmp_path, "candidate").with_name("requests.sh").write_text(script)
    write(next(tmp_path.glob("candidate-logs/*")), "serve.sh", "#!/bin/sh\nserve")
    save(tmp_path / "baseline.json", base)
    save(tmp_path / "candidate.json", new)
    draft = bundled(tmp_path, capsys)[0]["issue.md"]
    assert re.findall(r'(timed|another)"', draft) == ["timed"]
    assert "-H 'X-Api-Key: ***'" in draft
    assert "such requests, 1 at a time" in draft
