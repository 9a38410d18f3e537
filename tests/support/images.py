"""Test images, made from this host's own files because nothing may be pulled."""

import contextlib
import functools
import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

import docker
import yaml
from filelock import FileLock

import pytest_neuron
from pytest_neuron.simulator import chip
from pytest_neuron.util.tags import TAG_LABEL, is_under

SYSTEM_PYTHON = "/usr/bin/python3"
PACKAGE = Path(pytest_neuron.__file__).parent
CHECKOUT = Path(__file__).parents[2]
VENDOR = Path(__file__).with_name("vendor")
_TOOLS = "sh env tr sleep tail cat ls stat chown chmod uname which dirname"


class Images:
    def __init__(self, client):
        self.client = client

    @contextlib.contextmanager
    def _building(self, *recipe):
        """Yields the image's name, and whether it is still to be made. Its recipe is its tag."""
        digest = hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]
        with FileLock(f"/tmp/pytest-neuron-test-image-{digest}.lock"):
            try:
                missing = not self.client.images.get(f"pytest-neuron-test:{digest}")
            except docker.errors.ImageNotFound:
                missing = True
            yield f"pytest-neuron-test:{digest}", missing

    def _import(self, folders, programs, version=""):
        with self._building(folders, programs, version) as (name, missing):
            if missing:
                with tempfile.NamedTemporaryFile(dir="/var/tmp") as spool:
                    _write_root(spool.name, folders, programs)
                    repository, tag = name.split(":")
                    self.client.api.import_image_from_file(spool.name, repository, tag)
                self.client.images.get(name)
            return name

    def derive(self, base, files=None, env=None, **config):
        """`files` maps paths to text; one that starts with #! is executable."""
        with self._building(base, files, env, config) as (name, missing):
            if missing:
                container = self.client.containers.create(base, ["sh"], environment=env)
                container.put_archive("/", _tar_of(files or {}))
                changes = [f"{key.upper()} {json.dumps(value)}" for key, value in config.items()]
                container.commit(*name.split(":"), changes=changes)
                container.remove()
            return name

    @functools.cached_property
    def bare(self):
        """A shell and Python, and the simulated runtime as `chip`."""
        where = "import os, sys; print(os.path.dirname(os.__file__), sys.version)"
        library, version = subprocess.check_output([SYSTEM_PYTHON, "-c", where], text=True).split(
            " ", 1
        )
        # libc loads this to end a daemon thread as Python exits, and aborts without it.
        unwinders = sorted(map(str, Path("/usr/lib").glob("*/libgcc_s.so.1")))
        base = self._import([library], [SYSTEM_PYTHON, *unwinders], version)
        return self.derive(
            base, _shim(), {"PYTHONPATH": "/shim", "PATH": "/usr/local/bin:/usr/bin"}
        )

    def imitation(self, flavor, packages=None, **more):
        """A stand-in server behind an entrypoint that behaves as its vendor's does."""
        program, module, usual, config = _IMITATIONS[flavor]
        sources = [PACKAGE / "__init__.py", PACKAGE / "errors.py", *PACKAGE.glob("simulator/*.py")]
        sources += [PACKAGE / f"util/{name}.py" for name in ("__init__", "files", "yamlfile")]
        files = {
            f"/shim/pytest_neuron/{p.relative_to(PACKAGE)}": p.read_text() for p in sorted(sources)
        }
        for path in sorted(Path(yaml.__file__).parent.glob("*.py")):
            files[f"/shim/yaml/{path.name}"] = path.read_text()
        files[f"/usr/local/bin/{program}"] = (
            f"#!{SYSTEM_PYTHON} -u\nimport sys\nfrom pytest_neuron.simulator.{module} import main\n"
            f"main({flavor!r}, sys.argv[1:])\n"
        )
        for name, version in (usual if packages is None else packages).items():
            files[f"/shim/{name.replace('-', '_')}-{version}.dist-info/METADATA"] = (
                f"Name: {name}\nVersion: {version}\n"
            )
        files["/var/lib/dpkg/status"] = (
            "Package: aws-neuronx-runtime-lib\nStatus: install ok installed\nVersion: "
            "2.33.10.0-abc\n"
        )
        return self.derive(self.bare, files | _vendor_files(), **config, **more)

    def for_gpus(self, image):
        """The same image, under a name that a run on GPUs doesn't take for Neuron's."""
        tag = image.partition(":")[2]
        self.client.api.tag(image, "pytest-gpu-test", tag)
        return f"pytest-gpu-test:{tag}"

    def with_file_tools(self, base):
        """With the programs that look after a folder on a cluster's volume."""
        tools = [Path(shutil.which(name, path="/usr/bin:/bin")) for name in ("mkdir", "rm")]
        return self.derive(base, {f"/usr/bin/{tool.name}": tool.read_bytes() for tool in tools})

    def nginx(self, servers):
        """Debian's nginx."""
        program = str(servers / "nginx/usr/sbin/nginx")
        files = {
            "/etc/passwd": "nobody:x:65534:65534::/:/bin/sh\n",
            "/etc/group": "nogroup:x:65534:\n",
            "/var/lib/nginx/.keep": "",
            "/var/log/nginx/.keep": "",
            "/run/.keep": "",
        }
        command = [program, "-g", "daemon off; error_log stderr;"]
        return self.derive(self._import([], [program]), files, cmd=command)

    def _real(self, venv, *folders):
        python = Path(venv, "bin/python").resolve()
        home = subprocess.check_output(
            [python, "-c", "import sys; print(sys.base_prefix)"], text=True
        ).strip()
        # A system Python's prefix is all of /usr, of which only its library is wanted.
        library = [home] if home != "/usr" else [f"/usr/lib/{python.name}"]
        everything = [str(venv), *library, *map(str, folders)]
        base = self._import(everything, [str(python)], Path(venv, "lock").read_text())
        env = {
            "PATH": f"{venv}/bin:/usr/bin",
            "PYTHONPATH": "/shim",
            "HOME": "/tmp",
            "USER": "root",
        }
        return base, env | {"OMP_NUM_THREADS": "1", "AWS_EC2_METADATA_DISABLED": "true"}

    def real_vllm(self, servers):
        base, env = self._real(servers / "vllm")
        platform = CHECKOUT / "ci/servers/vllm_cpu_platform"
        sources = sorted(p for p in platform.rglob("*") if p.is_file() and p.suffix != ".pyc")
        files = {f"/shim/{p.relative_to(platform)}": p.read_text() for p in sources}
        # With no address of its own, vLLM opens a socket towards a public one to find it.
        env |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
        files |= _shim() | _vendor_files()
        return self.derive(base, files, env, entrypoint=["python", "/vendor/run_as_child.py"])

    def real_torchserve(self, servers, old=False, archive=None, **more_env):
        """Real TorchServe and SageMaker's toolkit, laid out and started as in AWS's image."""
        java = Path(shutil.which("java")).resolve().parents[1]
        settings = Path("/etc").glob("java-*-openjdk")
        base, env = self._real(servers / "torchserve", servers / "torchserve-0.11", java, *settings)
        env |= {"JAVA_HOME": str(java), **more_env}
        if old:
            env["PYTHONPATH"] += f":{servers / 'torchserve-0.11'}"
        files = _shim() | _vendor_files()
        files["/shim/torch_neuronx.py"] = (VENDOR / "torch_neuronx.py").read_text()
        files["/home/model-server/config.properties"] = files["/vendor/torchserve.properties"]
        files["/home/model-server/tmp/.keep"] = ""
        files["/opt/ml/model/.keep"] = ""
        # TorchServe runs this program to end a worker.
        files["/usr/bin/kill"] = '#!/bin/sh\nkill "$@"\n'
        if archive:
            files["/opt/ml/model/tiny.mar"] = archive
        return self.derive(
            base,
            files,
            {"TEMP": "/home/model-server/tmp", **env},
            entrypoint=["python", "/vendor/serve_then_tail.py"],
            cmd=["/vendor/torchserve_in_background.sh"],
        )


_RUN_AS_CHILD = {"entrypoint": ["python3", "/vendor/run_as_child.py"]}
_IMITATIONS = {
    "nxdi": ("vllm", "vllm", {"vllm": "0.16.0", "vllm-neuron": "0.5.3"}, _RUN_AS_CHILD),
    "native": ("vllm", "vllm", {"vllm": "0.24.0", "vllm-neuron": "0.24.0.1.1.0"}, _RUN_AS_CHILD),
    "upstream": ("vllm", "vllm", {"vllm": "0.24.0"}, {"entrypoint": ["vllm", "serve"]}),
    "optimum": (
        "optimum-cli",
        "vllm",
        {"vllm": "0.11.0", "optimum-neuron": "0.4.4"},
        {"entrypoint": ["./optimum.sh"], "workdir": "/vendor"},
    ),
    "neuron": ("text-generation-launcher", "tgi", {}, {"entrypoint": ["/vendor/tgi.sh"]}),
}


def left_under(engine, tag):
    """The containers, networks and volumes that were made under a tag."""
    ours = {"label": TAG_LABEL}
    things = [*engine.quick.networks(filters=ours), *engine.quick.volumes(ours)["Volumes"]]
    names = [thing["Name"] for thing in things if is_under(thing["Labels"][TAG_LABEL], tag)]
    return names + engine.containers_under(tag)


def archive_of(config="", version="1.0", name="tiny"):
    """A model archive, as torch-model-archiver lays one out."""
    if "maxBatchDelay" not in config:
        config = f"maxBatchDelay: 200\n{config}\n"
    # TorchServe ignores an archive's minWorkers unless maxWorkers is at least as large.
    if "minWorkers" in config and "maxWorkers" not in config:
        config = f"maxWorkers: 8\n{config}"
    model = {
        "modelName": name,
        "handler": "handler.py",
        "modelVersion": version,
        "configFile": "c.yaml",
    }
    manifest = {
        "runtime": "python",
        "model": model,
        "archiverVersion": "0.12.0",
        "createdOn": "01/01/2026 00:00:00",
    }
    members = {
        "MAR-INF/MANIFEST.json": json.dumps(manifest),
        "handler.py": (VENDOR / "handler.py").read_text(),
        "c.yaml": config,
    }
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for member, text in members.items():
            archive.writestr(zipfile.ZipInfo(member), text)
    return data.getvalue()


def _shim():
    return {"/shim/chip.py": Path(chip.__file__).read_text()}


def _vendor_files():
    return {f"/vendor/{path.name}": path.read_text() for path in sorted(VENDOR.glob("*.*"))}


def _tar_of(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for path, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.size = len(content)
            entry.mode = 0o755 if content.startswith((b"#!", b"\x7fELF")) else 0o644
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def _write_root(path, folders, programs):
    programs = [*programs, *(shutil.which(tool, path="/usr/bin:/bin") for tool in _TOOLS.split())]
    # Of a Python installation, only the standard library. A virtual environment has no os.py.
    libraries = [found.parent for folder in folders for found in Path(folder).glob("lib/*/os.py")]
    left_out = {str(library / name) for library in libraries for name in ("site-packages", "test")}
    found = (str(file) for folder in folders for file in Path(folder).rglob("*.so*"))
    objects = [file for file in found if not file.startswith(tuple(left_out))]
    listing = subprocess.run(["ldd", *programs, *objects], capture_output=True, text=True).stdout
    needed = set(re.findall(r"(?m)(?:=> |^\t)((?:/usr)?/lib\S+) \(", listing))
    with tarfile.open(path, "w") as archive:

        def add(name, kind, mode=0o755, link=""):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.linkname = kind, mode, link
            archive.addfile(entry)

        # sbin must be a real directory, or the engine can't mount its init there.
        for name in ("dev", "etc", "proc", "sbin", "sys", "usr", "usr/bin", "usr/lib", "usr/lib64"):
            add(name, tarfile.DIRTYPE)
        add("tmp", tarfile.DIRTYPE, 0o1777)
        for name in ("bin", "lib", "lib64"):
            add(name, tarfile.SYMTYPE, link=f"usr/{name}")
        added = set()

        def once(entry):
            unwanted = entry.name in added or f"/{entry.name}" in left_out
            added.add(entry.name)
            return None if unwanted else entry

        for folder in folders:
            archive.add(folder, filter=once)
        archive.dereference = True
        for file in sorted(needed | set(programs)):
            archive.add(file, re.sub(r"^/(?=lib|bin)", "/usr/", file), filter=once)
