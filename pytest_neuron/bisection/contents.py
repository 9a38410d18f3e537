"""Reads an image's files from an archive, in one pass, and keeps only what a mix can need."""

from __future__ import annotations

import copy
import hashlib
import posixpath
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

DPKG_STATUS = "/var/lib/dpkg/status"
# The files that say which packages there are, and what each one owns.
_METADATA = re.compile(
    r"^/var/lib/dpkg/(status|info/[^/]+\.list)$|\.egg-info$|\.(dist|egg)-info/"
    r"(METADATA|PKG-INFO|RECORD|installed-files\.txt|top_level\.txt|direct_url\.json)$"
)
_CHUNK = 1 << 20
_MOST_LINKS = 40


class Entry(NamedTuple):
    """All that makes two files the same. Their times don't count."""

    type: bytes
    mode: int
    uid: int
    gid: int
    # A file's digest, or a link's target.
    content: str
    attributes: tuple[tuple[str, str], ...]


@dataclass
class Contents:
    """One image's files, by their absolute paths."""

    entries: dict[str, Entry] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)

    def is_folder(self, path: str) -> bool:
        return path in self.entries and self.entries[path].type == tarfile.DIRTYPE

    def real_path(self, path: str) -> str:
        """Follows the links among a path's folders, as from /lib to /usr/lib."""
        if path in self.entries:
            return path
        *waiting, name = path.split("/")
        folder = "/"
        links = 0
        while waiting and links < _MOST_LINKS:
            step = posixpath.normpath(posixpath.join(folder, waiting.pop(0)))
            entry = self.entries.get(step)
            if entry is None or entry.type != tarfile.SYMTYPE:
                folder = step
                continue
            links += 1
            waiting[:0] = entry.content.split("/")
            if entry.content.startswith("/"):
                folder = "/"
        return posixpath.join(folder, name)


class Spool:
    """The files of the bad image that the good one lacks or has otherwise."""

    def __init__(self, file: IO[bytes], good: Contents) -> None:
        self._file = file
        self._good = good
        # Each one's header, and where its data starts.
        self._kept: dict[str, tuple[tarfile.TarInfo, int]] = {}
        self._end = 0

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)

    def settle(self, path: str, entry: Entry, member: tarfile.TarInfo) -> None:
        """Keeps what was just written, unless the good image has the same."""
        if self._good.entries.get(path) == entry:
            self._file.seek(self._end)
            return
        kept = (member, self._end)
        if member.islnk():
            # A mix may lack the file that this is a hard link to, so it becomes a copy.
            kept = self._kept.get(_absolute(member.linkname), kept)
        self._kept[path] = kept
        self._end = self._file.tell()

    def archived(self, path: str) -> Iterator[bytes]:
        """Gives one file as a part of an archive."""
        member, start = self._kept[path]
        header = copy.copy(member)
        header.name = path.lstrip("/")
        header.pax_headers = {k: v for k, v in member.pax_headers.items() if k != "path"}
        yield header.tobuf(tarfile.PAX_FORMAT)
        self._file.seek(start)
        for done in range(0, member.size, _CHUNK):
            yield self._file.read(min(_CHUNK, member.size - done))
        yield bytes(-member.size % tarfile.BLOCKSIZE)


def read_contents(stream: IO[bytes], spool: Spool | None = None) -> Contents:
    """Reads the archive of an image's root folder."""
    contents = Contents()
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
        while member := archive.next():
            # tarfile would hold every header.
            archive.members.clear()  # type: ignore[attr-defined]
            path = _absolute(member.name)
            if member.islnk():
                target = _absolute(member.linkname)
                entry = contents.entries[target]
                if target in contents.metadata:
                    contents.metadata[path] = contents.metadata[target]
            elif member.isfile():
                data = archive.extractfile(member)
                assert data
                entry = _entry_of(member, _read_file(data, path, contents, spool))
            else:
                entry = _entry_of(member, member.linkname)
            contents.entries[path] = entry
            if spool:
                spool.settle(path, entry, member)
    return contents


def _read_file(data: IO[bytes], path: str, contents: Contents, spool: Spool | None) -> str:
    digest = hashlib.sha256()
    is_metadata = _METADATA.search(path)
    text = b""
    while chunk := data.read(_CHUNK):
        digest.update(chunk)
        if spool:
            spool.write(chunk)
        if is_metadata:
            text += chunk
    if is_metadata:
        contents.metadata[path] = text.decode(errors="surrogateescape")
    return digest.hexdigest()


def _entry_of(member: tarfile.TarInfo, content: str) -> Entry:
    attributes = sorted(pair for pair in member.pax_headers.items() if ".xattr." in pair[0])
    return Entry(member.type, member.mode, member.uid, member.gid, content, tuple(attributes))


def _absolute(name: str) -> str:
    return posixpath.normpath(posixpath.join("/", name))


def folders_above(path: str) -> Iterator[str]:
    """Gives the nearest first, and not the root."""
    while path := path.rpartition("/")[0]:
        yield path
