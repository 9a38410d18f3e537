"""Hosts with GPUs: the simulator's tree, read by its own NVML or by the real nvidia-ml-py."""

import sys
from pathlib import Path

from pytest_neuron import HTTPServer
from pytest_neuron.simulator import chip

P5 = "p5.48xlarge"
SIMULATOR = str(Path(chip.__file__).parent)
_SERVE = """
import http.server as h
h.test(h.SimpleHTTPRequestHandler, port=int(sys.argv[1]), bind="127.0.0.1")
"""


def node_of(root, gpu):
    """The simulator numbers its nodes in another order than its GPUs."""
    return Path(root, f"dev/nvidia{gpu ^ 2}")


def befall(root, gpu, words):
    with node_of(root, gpu).open("a") as node:
        node.write(f"{words}\n")


def mend(root, gpu, words):
    node = node_of(root, gpu)
    node.write_text(node.read_text().replace(words, ""))


def serving_after(statements):
    """The source of a server that first runs these."""
    return f"import os, sys\n{statements}\n{_SERVE}"


def server(statements="chip.claim()", cores="0-0", **fields):
    source = serving_after(f"sys.path.append({SIMULATOR!r})\nimport chip\n{statements}")
    command = [sys.executable, "-IS", "-c", source, "{port}"]
    return HTTPServer(command, cores=cores, ready_path="/", **fields)
