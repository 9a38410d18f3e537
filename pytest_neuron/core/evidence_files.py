"""The files that are kept beside a server's log. A run writes them, and `bundle` packs them."""

from __future__ import annotations

from fnmatch import fnmatch
from pathlib import Path

LOG = "server.log"
# These two repeat the run on any host, with no plugin.
SERVE = "serve.sh"
REQUESTS = "requests.sh"
NEURON_LS = "neuron-ls.json"
# A folder, with a numbered one inside for each compile.
COMPILER = "compiler"
COMPILER_NOTES = "notes.txt"

COMPILER_LOGS = ("log-neuron-cc.txt", "model.log", "*.neuron-cc.log")
_COMMANDS = ("command.txt", "compile_flags*.json", "compiler_args.txt")
# Not inf1's graph_def.pb, which has the weights in it.
_GRAPHS = ("*.hlo_module.pb", "*.hlo.pb", "graph.hlo")

# The comments in `REQUESTS` that say more of the request before them.
AFTER_A_FAILURE = "# A test failed after that request."
AFTER_A_LOAD = "# A load of many requests began with that one."
# The digest of the benchmark's work follows.
AFTER_A_BENCHMARK = "# A benchmark timed requests like that one:"


def is_graph(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _GRAPHS)


def is_the_compilers(name: str) -> bool:
    """Tells a compile's log, command or graph from all else in its folder, such as weights."""
    return any(fnmatch(name, pattern) for pattern in (*COMPILER_LOGS, *_COMMANDS, *_GRAPHS))


def write(path: Path, data: bytes) -> None:
    """Writes a file that only its owner can read, as the log is."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    path.write_bytes(data)
