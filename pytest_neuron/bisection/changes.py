"""What differs between two images, as changes that can each be made to the good one."""

from __future__ import annotations

import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_neuron.bisection.contents import DPKG_STATUS, Contents, Spool, folders_above
from pytest_neuron.bisection.packages import DEBIAN, PYTHON, Inventory, PackageId
from pytest_neuron.util.ranges import count

_BYTECODE = re.compile(r"(.*)/__pycache__/([^/.]+)\.[^/]*pyc")
# Every build leaves its traces here, so these are named last.
_TRACES = ("/var/", "/tmp/", "/root/.cache/")
_MOST_NAMED = 5


@dataclass(frozen=True)
class Change:
    """A package that differs, or one of the two parts of the remainder."""

    text: str
    package: PackageId | None = None
    paths: tuple[str, ...] = ()
    # The keys of the image's config that it changes.
    settings: tuple[str, ...] = ()


class Snapshot(NamedTuple):
    """An image's files, and the part of its config that decides how it runs."""

    contents: Contents
    config: Mapping[str, Any]


class Mix(NamedTuple):
    """What turns the good image into a trial's."""

    delete: list[str]
    # Folders that go too, if that leaves them empty. The deepest come first.
    prune: list[str]
    archive: Iterator[bytes]
    config: Mapping[str, Any]


class Difference:
    """All the changes from a good image to a bad one. Together they make the bad one."""

    def __init__(self, good: Snapshot, bad: Snapshot, spool: Spool) -> None:
        self._good = good
        self._bad = bad
        self._spool = spool
        self._old = Inventory(good.contents)
        self._new = Inventory(bad.contents)

        paths: defaultdict[PackageId | None, list[str]] = defaultdict(list)
        for path, source in _differing(good.contents, bad.contents):
            owners = self._new.owners_of(source) or self._old.owners_of(source)
            # Two packages may list one file. It is then the upgraded one that changed it.
            upgraded = list(filter(self._has_a_new_version, owners))
            for owner in upgraded or owners:
                paths[owner].append(path)
            if not owners:
                paths[None].append(path)
        ids = self._old.packages.keys() | self._new.packages.keys()
        changed = [one for one in sorted(ids) if one in paths or self._has_a_new_version(one)]
        namesakes = Counter((one.kind, one.name) for one in ids)
        self.changes = [
            Change(self._describe(one, namesakes[one.kind, one.name] > 1), one, tuple(paths[one]))
            for one in self._dependencies_first(changed)
        ]
        self.changes += _other_files(paths[None])
        self.changes += _other_settings(good.config, bad.config)

    def _versions(self, package: PackageId) -> tuple[str, str]:
        old = self._old.packages.get(package)
        new = self._new.packages.get(package)
        return old.version if old else "none", new.version if new else "none"

    def _has_a_new_version(self, package: PackageId) -> bool:
        was, now = self._versions(package)
        return was != now

    def _describe(self, package: PackageId, has_namesakes: bool) -> str:
        was, now = self._versions(package)
        notes = []
        if package.kind == DEBIAN:
            notes.append(DEBIAN)
        if has_namesakes:
            notes.append(package.place)
        if was == now:
            notes.append("other files")
        text = f"{package.name} {was} -> {now}"
        if notes:
            text += f" ({', '.join(notes)})"
        return text

    def _dependencies_first(self, changed: list[PackageId]) -> list[PackageId]:
        """A new package may need another's new version, and an old one a package that goes."""
        staying = [one for one in changed if one in self._new.packages]
        by_name = defaultdict(list)
        for one in staying:
            by_name[one.kind, one.name].append(one)
        seen = set()
        ordered = []

        def visit(package: PackageId) -> None:
            if package in seen:
                return
            seen.add(package)
            for name in self._new.packages[package].requires:
                for needed in by_name[package.kind, name]:
                    visit(needed)
            ordered.append(package)

        for one in staying:
            visit(one)
        going = [one for one in changed if one not in seen]
        return ordered + sorted(going, key=lambda one: one.kind != PYTHON)

    def mix(self, changes: Collection[Change]) -> Mix:
        good = self._good.contents
        bad = self._bad.contents
        paths = {path for change in changes for path in change.paths}
        gone = paths - bad.entries.keys()
        copied = paths - gone
        copied |= {one for one in _folders_of(copied) if not good.is_folder(one)}
        folders = {one for one in gone | _folders_of(gone) if good.is_folder(one)}
        prune = sorted((one for one in folders if not bad.is_folder(one)), reverse=True)

        config = dict(self._good.config)
        for change in changes:
            config |= {key: self._bad.config[key] for key in change.settings}
        debian = {one.package for one in changes if one.package and one.package.kind == DEBIAN}
        return Mix(sorted(gone - folders), prune, self._archive(sorted(copied), debian), config)

    def _archive(self, paths: list[str], debian: set[PackageId]) -> Iterator[bytes]:
        for path in paths:
            yield from self._spool.archived(path)
        if debian:
            status = self._dpkg_status(debian)
            header = tarfile.TarInfo(DPKG_STATUS.lstrip("/"))
            header.size = len(status)
            yield header.tobuf() + status + bytes(-len(status) % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _dpkg_status(self, changed: set[PackageId]) -> bytes:
        """One file lists all Debian packages, so each mix needs its own."""
        packages = [one for one in self._old.packages.values() if one.id not in changed]
        packages += [one for one in self._new.packages.values() if one.id in changed]
        text = "".join(f"{one.stanza}\n\n" for one in packages if one.stanza)
        return text.encode(errors="surrogateescape")


def _folders_of(paths: Collection[str]) -> set[str]:
    return {folder for path in paths for folder in folders_above(path)}


def _differing(good: Contents, bad: Contents) -> Iterator[tuple[str, str]]:
    """Gives each path that differs, and the path whose package it goes with."""
    known = good.entries.keys() | bad.entries.keys()
    paths = {path for path in known if good.entries.get(path) != bad.entries.get(path)}
    holders = _folders_of(paths)
    for path in sorted(paths - {DPKG_STATUS}):
        # A folder comes and goes with what is in it.
        if path in holders and not (path in good.entries and path in bad.entries):
            continue
        bytecode = _BYTECODE.fullmatch(path)
        source = f"{bytecode[1]}/{bytecode[2]}.py" if bytecode else path
        if source not in known:
            yield path, path
        # Bytecode holds its source's time, so each build makes it differ.
        elif source in paths:
            yield path, source


def _other_files(paths: list[str]) -> Iterator[Change]:
    if paths:
        paths = sorted(paths, key=lambda path: path.startswith(_TRACES))
        text = f"{count(len(paths), 'file')} of no package ({_some_of(paths)})"
        yield Change(text, paths=tuple(paths))


def _other_settings(good: Mapping[str, Any], bad: Mapping[str, Any]) -> Iterator[Change]:
    keys = tuple(key for key in good if good[key] != bad[key])
    # Only the variables' names, since a value may be a secret.
    pairs = set(good["Env"]) ^ set(bad["Env"])
    names = sorted({f"Env {pair.partition('=')[0]}" for pair in pairs})
    names += [key for key in keys if key != "Env"]
    if names:
        yield Change(f"the image's config ({_some_of(names)})", settings=keys)


def _some_of(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        text += ", ..."
    return text
