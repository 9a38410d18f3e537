from pathlib import Path

from pytest_neuron.gate.compare import compare
from pytest_neuron.gate.policy import Policy
from pytest_neuron.gate.report import load

FORMAT_1 = Path(__file__).parents[1] / "data/report-format-1.json"
# The places of the sample's tests.
OUTPUTS, BATCH, SPEED = range(3)


def sample():
    """A stored run of the gate example: tests that record outputs, check a batch, and are timed."""
    return load(FORMAT_1)


def judged(base, new, rules=None):
    """The exit code, and the kinds of finding."""
    result = compare(base, new, rules or Policy())
    return result.exit_code, sorted({finding.change for finding in result.findings})


def not_judged(base, new, rules=None):
    """All that is listed as not judged, as one text."""
    result = compare(base, new, rules or Policy())
    return "\n".join(note.text for note in result.not_judged)


def timings(report):
    return report["tests"][SPEED]["benchmarks"]["default"]


def slow_down(report, factor):
    timings(report)["latency"] = [seconds * factor for seconds in timings(report)["latency"]]


def fail(report, cause=None, category=None):
    report["tests"][BATCH] |= {"outcome": "error", "cause": cause, "category": category}


def give_log(report, folder, side, text="a line\n"):
    """Gives the sample's server a log in a gate's folder, which has been moved since the run."""
    server = report["servers"][0]
    path = folder / f"{side}-logs/vllm-m-{server['id']}/server.log"
    path.parent.mkdir(parents=True)
    path.write_text(text)
    server["log"] = f"/gone/{folder.name}/{path.relative_to(folder)}"
    return path
