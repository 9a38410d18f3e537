"""What a line's level and its place in the log do to its weight."""

import pytest

from pytest_neuron.diagnosis import scanner
from pytest_neuron.diagnosis.signatures import ALL, Signature

CRASH = "2031-02-03T04:06:00Z [F134] neuronx-cc terminated abnormally"
BUSY = "ERROR: address already in use"
WORK = "INFO [model.py:9] Resolved architecture: LlamaForCausalLM"
LOCK = "[INFO]: Another process must be compiling m.pb, been waiting for: 31.0 minutes"
RAISED = 'Traceback (most recent call last):\n  File "/a.py", line 9, in load\n'
ASIDES = [
    "2031-02-03 04:05:06,007 - INFO - patch.py:204 - {}",
    "(EngineCore pid=7) INFO 02-03 04:05:06 [core.py:9] {}",
    "WARNING 02-03 04:05:06 [core.py:9] {}",
    "INFO:root:{}",
    "04:05:06.007 [Info] (router) {}",
    "2031-02-03T04:05:06.7Z  WARN router: {}",
    "I0203 04:05:06.007 1 server.cc:9] {}",
    "[W203 04:05:06.007 socket.cpp:9] {}",
    "2031-02-03 04:05:06.000007: W runtime.cc:9] {}",
    "/lib/a.py:9: UserWarning: {}",
    "[WARN ] W-9000-m_1.0-stderr MODEL_LOG - INFO:handler:{}",
    '{{"message": "{}", "level": "info"}}',
    'time=04:05:06 level=warning msg="{}"',
]


def diagnosed(*lines, failed=True, extra=()):
    reader = scanner.Scanner(extra)
    reader.feed("\n".join(lines).encode())
    return reader.diagnose(failed=failed)


@pytest.mark.parametrize("aside", ASIDES)
def test_no_phrase_gives_a_cause_as_information_or_as_a_warning(aside):
    rows = [row for row in ALL.rows if not row.waiting and row.weight != row.weight.RETRYING]
    phrases = [phrase.replace("*", " ") for row in rows for phrase in row.phrases]
    found = diagnosed(*map(aside.format, phrases))
    assert found.cause is None, found.evidence


@pytest.mark.parametrize("level", ["INFO - ", ""])
def test_a_patch_for_a_busy_port_does_not_hide_a_compiler_s_crash(level):
    found = diagnosed(f"{level}Patch applied (EADDRINUSE is avoided)", CRASH)
    assert (found.cause, found.category) == ("compiler-error", "defect")


@pytest.mark.parametrize(
    "log",
    [
        "[INFO ] W-9000-m_1.0-stdout MODEL_LOG - address already in use",
        "INFO launcher: ERROR server: address already in use",
        "".join(
            f"INFO - {line}\n" for line in f"{RAISED}OSError: address already in use".split("\n")
        ),
        "OSError: with the level INFO, address already in use",
        "serve --log-level INFO: address already in use",
        "Error: listen EADDRINUSE :::8000",
    ],
)
def test_an_error_is_one_whatever_level_stands_near_it(log):
    assert diagnosed(log).cause == "port-in-use"


@pytest.mark.parametrize("gap", [0, scanner._BLOCK], ids=["one block", "two blocks"])
@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (CRASH, "compiler-error"),
        (f"{RAISED}KeyError: 'head'", "worker-crash"),
        ("Segmentation fault", "worker-crash"),
        ("FATAL: odd shapes", None),
        ("ERROR [load.py:9] odd shapes", None),
    ],
)
def test_an_error_that_was_survived_gives_way_to_the_last(end, cause, gap):
    found = diagnosed(f"{RAISED}OSError: address already in use", "\n" * gap, WORK, end)
    assert (found.cause, found.evidence) == (cause, end.splitlines()[-1])


def test_an_error_that_comes_again_was_not_survived():
    assert diagnosed(*[BUSY] * 300, WORK, BUSY, CRASH).cause == "port-in-use"


@pytest.mark.parametrize(
    "news",
    [
        "ERROR EngineCore failed to start.",
        f"{RAISED}RuntimeError: [gloo/pair.cc:9] Connection closed by peer",
    ],
)
def test_another_rank_s_progress_does_not_excuse_the_rank_that_failed(news):
    assert diagnosed(f"{RAISED}ImportError: no", WORK, news).cause == "missing-dependency"


def test_a_server_that_got_ready_survived_what_came_before():
    assert diagnosed(BUSY, "INFO: Application startup complete.", failed=False).cause is None


@pytest.mark.parametrize("wait", [LOCK, "WARN etcd not reachable yet"])
def test_a_wait_counts_only_if_no_error_follows(wait):
    assert diagnosed("ERROR odd shapes", wait).category == "infrastructure"
    assert diagnosed(wait, "ERROR odd shapes").category is None


def test_a_user_s_signature_counts_at_any_level_and_place():
    own = [Signature("licence", "licence has expired")]
    assert diagnosed("INFO licence has expired", WORK, CRASH, extra=own).cause == "licence"


@pytest.mark.parametrize(
    ("lines", "shown"),
    [
        (["ERROR a: one", "FATAL: odd shapes", "INFO closing"], "FATAL: odd shapes"),
        (
            ["ERROR a: old", "INFO on", "ERROR b: ******", "ERROR b: odd shapes"],
            "ERROR b: odd shapes",
        ),
        (["E0203 04:05:06.7 1 a.cc:9] odd shapes", "bye"], "E0203 04:05:06.7 1 a.cc:9] odd shapes"),
        (["can't open tuning.yaml", "WARNING failed to close", "bye"], "can't open tuning.yaml"),
        (["ERROR odd shapes", "ERROR Shard 0 failed to start"], "ERROR odd shapes"),
        (
            ["ERROR NRT:nrt_infodump  Driver: 2.9", "ERROR NRT:nrt_infodump  Failure: NRT_INVALID"],
            "ERROR NRT:nrt_infodump Failure: NRT_INVALID",
        ),
        (["no such licence", '"GET /errors HTTP/1.1" 200 -', ""], "no such licence"),
    ],
)
def test_the_line_that_best_explains_an_unknown_failure_comes_first(lines, shown):
    assert diagnosed(*lines).evidence.splitlines()[0] == shown


@pytest.mark.parametrize("failed", [True, False])
def test_a_log_with_no_complaint_has_no_evidence(failed):
    assert diagnosed("INFO failed over to a mirror", "loading", failed=failed).evidence == ""


def test_an_exception_that_a_start_survived_is_not_a_request_s():
    reader = scanner.Scanner()
    reader.feed(f"{RAISED}OSError: no mirror\nINFO: Application startup complete.\n".encode())
    assert reader.first_exception() is None
    reader.feed(f"{RAISED}KeyError: 'head'\n{RAISED}ValueError: later".encode())
    assert reader.first_exception() == "KeyError: 'head'"


@pytest.mark.parametrize(
    "line",
    [
        "ERROR [neuron-cc]:  An Internal Compiler Error has occurred",
        "ERROR - cache.py:9 - Compilation failed - terminating process for cleanup: odd shapes",
    ],
)
def test_a_compiler_that_ends_with_no_traceback_is_named(line):
    assert diagnosed(line, "FATAL: odd shapes").cause == "compiler-error"
