"""Files as pip and dpkg leave them. Each function gives their contents by their paths."""

import io
import posixpath
import tarfile
from typing import NamedTuple


class Link(NamedTuple):
    target: str
    is_hard: bool = False


class Owned(NamedTuple):
    text: str
    owner: int
    mode: int


def wheel(site, name, version, files=None, requires=()):
    home = f"{name}-{version}.dist-info"
    metadata = f"Name: {name}\nVersion: {version}\n"
    metadata += "".join(f"Requires-Dist: {one}\n" for one in requires)
    files = {**(files or {}), f"{home}/METADATA": metadata, f"{home}/RECORD": ""}
    files[f"{home}/RECORD"] = "".join(f"{path},,\r\n" for path in files)
    return {posixpath.normpath(posixpath.join(site, path)): one for path, one in files.items()}


def debian(*packages):
    """Each package is a name, a version and its files."""
    everything = {}
    status = ""
    for name, version, files in packages:
        status += f"Package: {name}\nStatus: install ok installed\nArchitecture: amd64\n"
        status += f"Version: {version}\n\n"
        everything |= files
        everything[f"/var/lib/dpkg/info/{name}:amd64.list"] = "\n".join(["/.", *files, ""])
    return everything | {"/var/lib/dpkg/status": status}


def archive_of(files):
    """The files, after all their folders."""
    folders = {path[:end] for path in files for end in range(1, len(path)) if path[end] == "/"}
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for folder in sorted(folders):
            entry = tarfile.TarInfo(folder[1:])
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry)
        for path, content in files.items():
            entry = tarfile.TarInfo(path[1:])
            if isinstance(content, Link):
                entry.type = tarfile.LNKTYPE if content.is_hard else tarfile.SYMTYPE
                entry.linkname = content.target[1:] if content.is_hard else content.target
                content = ""
            elif isinstance(content, Owned):
                content, entry.uid, entry.mode = content
                entry.gid = entry.uid
            entry.size = len(content.encode())
            archive.addfile(entry, io.BytesIO(content.encode()))
    return data.getvalue()
