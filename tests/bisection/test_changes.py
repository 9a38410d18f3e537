"""What differs between two images' files, and what a mix of them holds."""

import io
import json
import tarfile

import pytest
from support.packaged import Link, archive_of, debian, wheel

from pytest_neuron.bisection.changes import Difference, Snapshot
from pytest_neuron.bisection.contents import Spool, read_contents

SITE = "/opt/venv/lib/site-packages"
CONFIG = {"Env": ["A=1"], "Cmd": []}


class Images:
    def __init__(self, good, bad, config=CONFIG):
        self.spooled = io.BytesIO()
        before = read_contents(io.BytesIO(archive_of(good)))
        spool = Spool(self.spooled, before)
        after = read_contents(io.BytesIO(archive_of(bad)), spool)
        self.difference = Difference(Snapshot(before, CONFIG), Snapshot(after, config), spool)
        self.texts = [change.text for change in self.difference.changes]

    def mix(self, *starts):
        """The mix of the changes whose texts start so, and the text of each file in it."""
        mix = self.difference.mix([c for c in self.difference.changes if c.text.startswith(starts)])
        with tarfile.open(fileobj=io.BytesIO(b"".join(mix.archive))) as archive:
            files = {
                f"/{one.name}": archive.extractfile(one).read().decode()
                for one in archive
                if one.isfile()
            }
        return mix, files


def test_added_removed_upgraded_and_patched_packages_are_changes():
    same = wheel(SITE, "same", "1", {"same.py": ""})
    good = same | wheel(SITE, "gone", "1") | wheel(SITE, "Up_Graded", "1")
    good |= wheel(SITE, "patched", "1", {"p.py": "a"}) | debian(("libc", "1", {}), ("z", "1", {}))
    bad = same | wheel(SITE, "added", "1") | wheel(SITE, "Up_Graded", "2")
    bad |= wheel(SITE, "patched", "1", {"p.py": "b"}) | debian(("libc", "2", {}), ("z", "1", {}))
    assert Images(good, bad).texts == [
        "libc 1 -> 2 (Debian)",
        "added none -> 1",
        "patched 1 -> 1 (other files)",
        "up-graded 1 -> 2",
        "gone 1 -> none",
    ]


def test_a_package_comes_after_those_that_it_needs():
    good = wheel(SITE, "a", "1") | wheel(SITE, "b", "1") | wheel(SITE, "c", "1")
    bad = wheel(SITE, "a", "2", requires=["C>=2"]) | wheel(SITE, "b", "2")
    bad |= wheel(SITE, "c", "2", requires=["a", "b (==2)"])
    assert [text[0] for text in Images(good, bad).texts] == ["b", "c", "a"]


def test_each_python_has_its_own_packages():
    def image(version):
        return wheel(SITE, "x", version, {"x.py": version}) | wheel("/usr/site", "x", version)

    images = Images(image("1"), image("2"))
    assert images.texts == [f"x 1 -> 2 ({SITE})", "x 1 -> 2 (/usr/site)"]
    assert all(path.startswith("/usr/site/") for path in images.mix("x 1 -> 2 (/usr")[1])


def test_a_mix_drops_old_files_their_bytecode_and_their_folders():
    good = wheel(SITE, "x", "1", {"x/old/a.py": "", "x/b.py": "1", "../../bin/x": "1"})
    good |= {f"{SITE}/x/__pycache__/b.cpython-311.pyc": "1"}
    bad = wheel(SITE, "x", "2", {"x/b.py": "2", "../../bin/x": "2"})
    images = Images(good, bad)
    mix, files = images.mix("x")
    assert images.texts == ["x 1 -> 2"]
    assert {f"{SITE}/x/old/a.py", f"{SITE}/x/__pycache__/b.cpython-311.pyc"} < set(mix.delete)
    assert mix.prune == [f"{SITE}/x/old", f"{SITE}/x/__pycache__", f"{SITE}/x-1.dist-info"]
    assert files["/opt/venv/bin/x"] == files[f"{SITE}/x/b.py"] == "2"


def test_bytecode_of_the_same_source_is_no_change():
    package = wheel(SITE, "x", "1", {"x.py": ""})
    bytecode = f"{SITE}/__pycache__/x.cpython-311.pyc"
    assert Images(package | {bytecode: "monday"}, package | {bytecode: "tuesday"}).texts == []


def test_a_debian_mix_follows_linked_folders_and_has_its_own_status():
    def image(version):
        files = debian(("a", version, {"/lib/a.so": ""}), ("b", version, {}))
        del files["/lib/a.so"]
        return files | {"/lib": Link("usr/lib"), "/usr/lib/a.so": version}

    images = Images(image("1"), image("2"))
    assert images.texts == ["a 1 -> 2 (Debian)", "b 1 -> 2 (Debian)"]
    files = images.mix("a")[1]
    assert files["/usr/lib/a.so"] == "2"
    stanzas = files["/var/lib/dpkg/status"].strip().split("\n\n")
    assert sorted((one.split()[1], one.split()[-1]) for one in stanzas) == [("a", "2"), ("b", "1")]


@pytest.mark.parametrize("owner", ["debian", "wheel"])
def test_a_bundled_package_goes_with_the_one_that_brought_it(owner):
    def image(version):
        inner = wheel(f"{SITE}/outer/_vendor", "inner", version, {"inner.py": version})
        if owner == "debian":
            return debian(("outer", version, inner))
        return wheel(SITE, "outer", version, inner)

    assert [text.split()[0] for text in Images(image("1"), image("2")).texts] == ["outer"]


def test_a_package_owns_its_editable_source_or_with_no_record_its_module():
    def image(version):
        origin = json.dumps({"url": "file:///my%20src", "dir_info": {"editable": True}})
        files = wheel(SITE, "edited", "1", {"edited-1.dist-info/direct_url.json": origin})
        files[f"{SITE}/bare-{version}.dist-info/METADATA"] = f"Name: bare\nVersion: {version}\n"
        return files | {"/my src/a.py": version, f"{SITE}/bare/a.py": version}

    assert Images(image("1"), image("2")).texts == ["bare 1 -> 2", "edited 1 -> 1 (other files)"]


def test_a_file_that_moved_to_another_package_goes_with_that_one():
    good = wheel(SITE, "a", "1", {"m.py": "1"})
    images = Images(good, wheel(SITE, "a", "2") | wheel(SITE, "b", "1", {"m.py": "2"}))
    assert f"{SITE}/m.py" not in images.mix("a")[0].delete
    assert images.mix("b")[1][f"{SITE}/m.py"] == "2"


def test_a_hard_link_needs_no_other_package():
    good = wheel(SITE, "a", "1") | wheel(SITE, "b", "1")
    bad = wheel(SITE, "a", "2", {"a.so": "shared"})
    bad |= wheel(SITE, "b", "2", {"b.so": Link(f"{SITE}/a.so", is_hard=True)})
    assert Images(good, bad).mix("b")[1][f"{SITE}/b.so"] == "shared"


def test_the_remainder_comes_last_and_shows_no_value():
    bad = wheel(SITE, "x", "1") | {"/var/log/apt": "", "/workspace/serve.sh": ""}
    images = Images({}, bad, {"Env": ["A=1", "TOKEN=secret"], "Cmd": ["serve"]})
    assert images.texts == [
        "x none -> 1",
        "2 files of no package (/workspace/serve.sh, /var/log/apt)",
        "the image's config (Env TOKEN, Cmd)",
    ]
    assert images.mix("x")[0].config == CONFIG
    assert images.mix("the")[0].config["Cmd"] == ["serve"]


def test_files_that_are_the_same_are_not_kept():
    same = {f"/weights/{number}": "w" * 10_000 for number in range(20)}
    images = Images(same, same | {"/weights/5": "new"})
    assert len(images.spooled.getvalue()) < 11_000
    assert images.mix("1 file")[1] == {"/weights/5": "new"}
