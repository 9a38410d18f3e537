"""Finds the Debian and Python packages in an image's files, and what each one owns."""

from __future__ import annotations

import contextlib
import csv
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from pytest_neuron.bisection.contents import DPKG_STATUS, Contents, folders_above

DEBIAN = "Debian"
PYTHON = "Python"
_DPKG_INFO = "/var/lib/dpkg/info"
_PYTHON_METADATA = re.compile(r"(.*\.dist-info)/METADATA|(.*\.egg-info)(?:/PKG-INFO)?")


class PackageId(NamedTuple):
    kind: str
    name: str
    # A Python package's folder, since an image may have several Pythons. A Debian one's machine.
    place: str


@dataclass
class Package:
    """One package as one image has it."""

    id: PackageId
    version: str
    # The names of the packages that it depends on.
    requires: list[str]
    files: set[str] = field(default_factory=set)
    # It also owns whatever is at or under these paths, if no package lists that.
    trees: set[str] = field(default_factory=set)
    # A Debian package's part of dpkg's status file.
    stanza: str = ""


class Inventory:
    """The packages of one image."""

    def __init__(self, contents: Contents) -> None:
        self.packages: dict[PackageId, Package] = {}
        self._by_file: defaultdict[str, list[PackageId]] = defaultdict(list)
        self._by_tree: defaultdict[str, list[PackageId]] = defaultdict(list)
        for package in _debian_packages(contents):
            self._add(package)
        # The shallowest first, so that a package is known before those that it bundles.
        for path in sorted(contents.metadata, key=lambda path: (path.count("/"), path)):
            found = _PYTHON_METADATA.fullmatch(path)
            if found and not self._is_bundled(path, found[1] or found[2]):
                self._add(_python_package(contents, path, found[1] or found[2]))

    def _is_bundled(self, metadata: str, home: str) -> bool:
        """Tells whether a Python package came as a part of another package."""
        site = posixpath.dirname(home)
        return any(owner.place != site for owner in self._by_file.get(metadata, ()))

    def _add(self, package: Package) -> None:
        first = self.packages.setdefault(package.id, package)
        # An install over another can leave the metadata of both.
        if first.version != package.version:
            first.version += f" and {package.version}"
        for path in package.files:
            self._by_file[path].append(package.id)
        for path in package.trees:
            self._by_tree[path].append(package.id)

    def owners_of(self, path: str) -> list[PackageId]:
        if path in self._by_file:
            return self._by_file[path]
        for tree in (path, *folders_above(path)):
            if tree in self._by_tree:
                return self._by_tree[tree]
        return []


def _fields(text: str, name: str) -> list[str]:
    return [value.strip() for value in re.findall(rf"(?m)^{name}:(.*)$", text)]


def _field(text: str, name: str) -> str:
    return next(iter(_fields(text, name)), "")


def _debian_packages(contents: Contents) -> Iterator[Package]:
    records = defaultdict(set)
    for path in contents.entries:
        if path.startswith(f"{_DPKG_INFO}/"):
            records[path.rpartition(".")[0]].add(path)
    for stanza in contents.metadata.get(DPKG_STATUS, "").split("\n\n"):
        name = _field(stanza, "Package")
        if not name:
            continue
        machine = _field(stanza, "Architecture")
        depends = ",".join(_fields(stanza, "(?:Pre-)?Depends"))
        package = Package(
            PackageId(DEBIAN, name, machine),
            version=_field(stanza, "Version"),
            requires=re.findall(r"(?:^|[,|])\s*([\w+.-]+)", depends),
            stanza=stanza.strip("\n"),
        )
        if _field(stanza, "Status").endswith(("config-files", "not-installed")):
            package.version = "none"
        for stem in (f"{_DPKG_INFO}/{name}", f"{_DPKG_INFO}/{name}:{machine}"):
            listed = contents.metadata.get(f"{stem}.list", "").splitlines()
            package.files |= records[stem] | set(map(contents.real_path, listed))
        yield package


def _python_package(contents: Contents, metadata: str, home: str) -> Package:
    """`home` is its dist-info or egg-info."""
    site = posixpath.dirname(home)
    head = contents.metadata[metadata].partition("\n\n")[0]
    name = _field(head, "Name") or posixpath.basename(home).partition("-")[0]
    always = [line for line in _fields(head, "Requires-Dist") if "extra" not in line]
    package = Package(
        PackageId(PYTHON, _normal(name), site),
        version=_field(head, "Version"),
        requires=[_normal(re.split(r"[^\w.-]", line)[0]) for line in always],
        trees={home, *_editable_source(contents, home)},
    )

    def lines_of(file: str) -> list[str]:
        return contents.metadata.get(f"{home}/{file}", "").splitlines()

    listed = [posixpath.join(site, row[0]) for row in csv.reader(lines_of("RECORD")) if row]
    listed += [posixpath.join(home, line) for line in lines_of("installed-files.txt")]
    package.files = set(map(contents.real_path, listed))
    if not listed:
        for module in filter(None, lines_of("top_level.txt") or [name.replace("-", "_")]):
            package.trees |= {posixpath.join(site, module), posixpath.join(site, f"{module}.py")}
    return package


def _editable_source(contents: Contents, home: str) -> Iterator[str]:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        origin = json.loads(contents.metadata[f"{home}/direct_url.json"])
        if origin["dir_info"]["editable"]:
            yield contents.real_path(unquote(urlsplit(origin["url"]).path).rstrip("/"))


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
