"""`pytest-neuron bisect --packages` and its trial images, in a real engine."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.packaged import Link, Owned, archive_of, debian, wheel

from pytest_neuron.bisection.changes import Difference, Snapshot
from pytest_neuron.bisection.contents import Spool, read_contents
from pytest_neuron.cli import gate
from pytest_neuron.cli.main import main
from pytest_neuron.runtimes.docker.trial_images import TrialImages

# The images' PYTHONPATH.
SITE = "/shim"
# It loads every package, and each one may add to the load.
SERVER = """
import glob, socket, sys
load = sum(int(open(path).read()) for path in glob.glob("/usr/lib/plugins/*"))
for path in sorted(glob.glob("/shim/py??/__init__.py")):
    load += __import__(path.split("/")[2]).LOAD
if load > 1:
    raise RuntimeError("the graph does not fit")
listener = socket.create_server(("", int(sys.argv[1])))
while True:
    with listener.accept()[0] as client:
        client.recv(65536)
        client.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Length: 2\\r\\n\\r\\nok")
"""
SUITE = f"""
SPEC = HTTPServer(["python3", "-c", {SERVER!r}, "{{port}}"], image="app", cores=0)

@pytest.mark.neuron_server(SPEC)
def test_it_serves(neuron_server):
    assert neuron_server.get("/").text == "ok"

def test_another():
    with (HERE / "others").open("a") as others:
        others.write(".")
"""


@pytest.fixture
def image_of(engine, images):
    """Makes images with no tag, which pruning would take. Each must still be there at the end."""
    made = []

    def make(files, **config):
        container = engine.client.containers.create(images.bare, ["sh"])
        container.put_archive("/", archive_of(files))
        made.append(container.commit(conf=config).id)
        container.remove()
        return made[-1]

    yield make
    for image in made:
        engine.client.api.remove_image(image, noprune=True)


@pytest.fixture
def docker(engine):
    with contextlib.closing(TrialImages()) as trial_images:
        yield trial_images


def left_by(engine, pid):
    names = [tag for one in engine.quick.images() for tag in one["RepoTags"] or ()]
    names += [one["Names"][0] for one in engine.quick.containers(all=True)]
    return [name for name in names if "pytest-neuron-bisect" in name and f"-{pid}-" in name]


def release(version, loads=None, python=12, native=4, **sources):
    """So many Python packages, and so many Debian ones."""
    loads = loads or {}
    files = {}
    for name in (f"py{number:02}" for number in range(python)):
        source = f"{sources.get(name, '')}\nV{version} = LOAD = {loads.get(name, 0)}\n"
        files |= wheel(SITE, name, version, {f"{name}/__init__.py": source})
    packages = [
        (name, version, {f"/usr/lib/plugins/{name}.{version}": str(loads.get(name, 0))})
        for name in (f"deb{number}" for number in range(native))
    ]
    return files | debian(*packages)


@pytest.fixture
def bisect(runs, image_of, monkeypatch):
    """Its runs of pytest stay in this process, since a new one costs more than its test."""
    runs.write(SUITE)
    monkeypatch.setattr(gate, "_run_pytest", lambda words, _: runs.pytester.inline_run(*words).ret)

    def run(good, bad, *more):
        ends = [f"--good=app={image_of(good)}", f"--bad=app={image_of(bad)}"]
        flags = [*runs.flags, "--neuron-runtime=docker", "--tb=no", *more]
        return main(["bisect", *ends, "--packages", "--", *flags])

    return run


@pytest.mark.slow
def test_one_bad_package_among_sixteen_is_found_past_a_mix_that_cannot_start(bisect, capfd, engine):
    bad = release("2", {"py00": 2}, py03="from py04 import V2")
    code = bisect(release("1"), bad)
    out, progress = capfd.readouterr()
    assert (code, out.splitlines()[-1]) == (0, "culprit: py00 1 -> 2"), progress
    assert "the images differ in 16 changes" in progress
    assert re.search("skip: another finding: .*ImportError", progress)
    assert int(out.splitlines()[-2].split()[0]) == 13
    assert Path("others").read_text() == ".."
    assert not left_by(engine, os.getpid())


@pytest.mark.slow
def test_a_pair_that_fails_only_together_is_found(bisect, capfd, engine):
    bad = release("2", {"deb0": 1, "py00": 1}, python=2, native=1)
    code = bisect(release("1", python=2, native=1), bad, "-kserves")
    out, progress = capfd.readouterr()
    culprit = "culprit: deb0 1 -> 2 (Debian) and py00 1 -> 2, only together"
    assert (code, out.splitlines()[-1]) == (0, culprit), progress
    assert int(out.splitlines()[-2].split()[0]) == 9
    assert not left_by(engine, os.getpid())


@pytest.mark.slow
@pytest.mark.every_engine
def test_the_mix_of_all_changes_is_the_bad_image(docker, engine, image_of):
    long = "n" * 120
    old = {"x/old/a.py": "", "x/was_a_file": "", "x/was_a_folder/a": "", "x/link": Link("a")}
    old |= {"x/same": "same", "x/mode": Owned("", 0, 0o644)}
    new = {"x/was_a_file/a": "", "x/was_a_folder": Link("."), "x/link": Link(f"/{long}")}
    new |= {"x/same": "same", "x/mode": Owned("", 7, 0o4750), f"x/é {long}": "1"}
    new |= {"x/twin": Link(f"{SITE}/x/same", is_hard=True)}
    good = image_of(
        wheel(SITE, "x", "1", old) | debian(("gone", "1", {"/opt/gone/a": ""})),
        User="7",
        Env=["DROPPED=1"],
        Entrypoint=["old"],
    )
    bad = image_of(
        wheel(SITE, "x", "2", new) | debian(("new", "1", {"/opt/new/a": ""})) | {"/etc/a": ""},
        User="8",
        Env=["ADDED=1"],
        Cmd=["sh", "-c", "echo $ADDED ${DROPPED-unset}"],
    )

    def read(image, spool=None):
        with docker.files_of(image) as stream:
            return Snapshot(read_contents(stream, spool), docker.config_of(image))

    with tempfile.TemporaryFile() as file:
        before = read(good)
        spool = Spool(file, before.contents)
        after = read(bad, spool)
        difference = Difference(before, after, spool)
        with docker.built(good, *difference.mix(difference.changes[:1])) as image:
            unchanged = docker.config_of(image)
        with docker.built(good, *difference.mix(difference.changes)) as image:
            mixed = read(image)
            said = engine.client.containers.run(image, remove=True, network_mode="none")
    # podman gives the variables in any order.
    assert sorted(unchanged["Env"]) == sorted(before.config["Env"])
    assert unchanged | {"Env": []} == before.config | {"Env": []}
    differing = mixed.contents.entries.items() ^ after.contents.entries.items()
    # podman leaves its mount points in the container that deleted the files.
    assert [path for path, _ in differing if not re.match("/run|/etc/[ghmpr]", path)] == []
    assert mixed.config | {"Env": []} == after.config | {"Env": []}
    assert said == (b"1\n" if "podman" in engine.name else b"1 unset\n")
    assert not left_by(engine, os.getpid())


HOLDS_A_TRIAL = """
import json, sys
from pytest_neuron.runtimes.docker.trial_images import TrialImages
docker = TrialImages()
base = sys.argv[1]
with docker.built(base, [], [], [bytes(1024)], docker.config_of(base)) as image:
    with docker.files_of(base):
        print(json.dumps(image), flush=True)
        sys.stdin.read()
"""


@pytest.mark.slow
def test_only_what_a_killed_bisect_left_is_removed(docker, engine, image_of):
    command = [sys.executable, "-c", HOLDS_A_TRIAL, image_of({"/a": ""})]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        trial = json.loads(other.stdout.readline())
        mine = f"pytest-neuron-bisect:saved-by-{other.pid}"
        engine.client.api.tag(trial, *mine.split(":"))
        docker.remove_leftovers()
        assert len(left_by(engine, other.pid)) == 2
        other.send_signal(signal.SIGKILL)
    docker.remove_leftovers()
    assert not left_by(engine, other.pid)
    assert docker.id_of(mine)
    engine.client.api.remove_image(mine, noprune=True)
