"""Every way to get a server, every misbehaviour, and the verdict where the two meet.

A column's verdict holds in every row, unless the row gives another or says why it can't apply.
"""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Verdict:
    """What the user sees. The exit status is 1 if the test fails, and otherwise 0."""

    outcome: str
    # Patterns for the test's own failure or skip reason. For a pass, for the run's output.
    words: tuple[str, ...] = ()


def passes(*words):
    return Verdict("passed", words)


def skips(*words):
    return Verdict("skipped", words)


def fails(*words):
    """In any of the test's phases."""
    return Verdict("failed", words)


@dataclass(frozen=True)
class DoesNotApply:
    why: str


@dataclass(frozen=True)
class Case:
    """What a server and its test do, and what must come of it."""

    verdict: Verdict
    # For support/puppet.py.
    misbehave: str = ""
    # The test's statements about its `server`.
    body: str = "assert server.generate('Hi', 2).text"
    # In place of those, for a row with no server: the statements of the program on the cores.
    script: str | DoesNotApply = "chip.claim()"
    marker: dict = field(default_factory=dict)
    flavor: str = "nxdi"
    # A simulated instance, or BLIND.
    host: str = "inf2.24xlarge"
    flags: tuple[str, ...] = ()
    # The source of a test that runs first, and passes.
    earlier_test: str = ""


@dataclass(frozen=True)
class Way:
    """A test module that gets SPEC's server and calls `check` on it, or else runs SCRIPT."""

    source: str
    # The method of `Trial` that makes the run ready.
    place: str = "on_the_host"
    has_server: bool = True
    # Whether the server's cores are a part of the test's own.
    on_the_tests_lease: bool = False
    # Whether several tests get one server.
    is_shared: bool = False
    # Whether its cluster has the DRA driver in the place of the device plugin.
    under_dra: bool = False
    # By column: a whole other case, or why there is none.
    unlike_the_rest: dict[str, Case | DoesNotApply] = field(default_factory=dict)


# A host on which no source of evidence can tell whether a core is held.
BLIND = "blind"
_NO_MODEL = DoesNotApply("it serves no model")
_ITS_CORES = "assert os.environ['NEURON_RT_VISIBLE_CORES'] == '4-5'"
_WHERE_THE_MARKER_SAYS = f"""
{_ITS_CORES}
server.assert_cores_in_use()
assert (set(server.lease.cores) <= {{4, 5}}) == ON_THE_TESTS_LEASE
"""
_ON_A_BLIND_HOST = {
    "host": BLIND,
    "misbehave": "cpu-fallback",
    "flavor": "upstream",
    "script": "pass",
}

COLUMNS = {
    "healthy": Case(
        passes(),
        body="server.assert_loaded()\nserver.assert_batch_size(4)\nserver.assert_cores_in_use()",
    ),
    "dies": Case(
        fails(r"exited with (code |status )?7"), "dies", body="die(server)", script="os._exit(7)"
    ),
    "another_model": Case(fails("someone/else"), "other-model", body="pass", script=_NO_MODEL),
    "off_its_cores": Case(
        fails(r"core 0\b"),
        "cpu-fallback",
        script=DoesNotApply("nothing says that a program is built for Neuron, or must use it"),
    ),
    "strays": Case(
        fails(r"core 1\b"),
        "stray-core",
        script=DoesNotApply("it is never ready, so it may end between two looks at the driver"),
    ),
    "leaks_a_core": Case(
        fails(r"release cores? 0\b"),
        "stuck-core",
        script="chip.claim(linger=3600)",
        flags=("--neuron-release-timeout=0",),
    ),
    "unverifiable_release": Case(fails("unverified|verif"), **_ON_A_BLIND_HOST),
    "evidence_turned_off": Case(
        passes("unverified"),
        flags=("--neuron-ignore-evidence=marks,pids,memory",),
        **_ON_A_BLIND_HOST,
    ),
    "error_in_a_200": Case(
        fails("the engine is on fire"),
        "error-in-200",
        body="server.assert_loaded()",
        script=_NO_MODEL,
    ),
    # No cell may show the secret. This one tries to.
    "prints_a_secret": Case(
        fails(r"my key is \*\*\*"),
        body="said = server.get('/secret').text\nprint(said)\nraise RuntimeError(said)",
        script="said = 'my key is ' + open(KEY_FILE).read()\nprint(said)\nraise RuntimeError(said)",
        flags=("--showlocals",),
    ),
    "real": Case(skips("real"), marker={"real": True}),
    "family": Case(skips("trn2"), marker={"family": "trn2"}),
    "lnc": Case(
        passes(),
        body="assert facts(server)['lnc'] == '1'\nserver.assert_cores_in_use()",
        script="assert os.environ['NEURON_LOGICAL_NC_CONFIG'] == '1'",
        marker={"lnc": 1},
        host="trn2.3xlarge",
    ),
    "impossible_lnc": Case(skips("size|lnc"), marker={"lnc": 2}),
    "cores": Case(
        passes(), body=_WHERE_THE_MARKER_SAYS, script=_ITS_CORES, marker={"cores": "4-5"}
    ),
    "too_many_cores": Case(skips("64 cores"), marker={"cores": 64}),
    "devices": Case(
        passes(), body=_WHERE_THE_MARKER_SAYS, script=_ITS_CORES, marker={"devices": "2-2"}
    ),
    "too_many_devices": Case(skips("32 devices"), marker={"devices": 32}),
}


def _but(column, **changes):
    return {column: replace(COLUMNS[column], **changes)}


def _not(why, *columns):
    return dict.fromkeys(columns, DoesNotApply(why))


def _on_gpus(column, **changes):
    marker = {"family": "nvidia"} | changes.pop("marker", COLUMNS[column].marker)
    return _but(column, host="p5.48xlarge", flavor="upstream", marker=marker, **changes)


_MARKER = """
@pytest.mark.neuron_server(SPEC)
def test_it(neuron_server):
    check(neuron_server)
"""
_LAUNCH = """
def test_it(neuron_launch):
    check(neuron_launch(SPEC))
"""
_WIDE_FACTORY = """
@pytest.fixture(scope="module")
def service(neuron_factory):
    with neuron_factory(SPEC) as server:
        yield server

def test_it(service):
    check(service)
"""
_EARLIER_SERVER = """
def test_earlier(neuron_launch):
    neuron_launch(SPEC)
"""
# A kept server's release is checked only when it is stopped.
_WHEN_KEPT = (
    _but("leaks_a_core", body="server.stop()")
    | _but("unverifiable_release", body="server.stop()")
    | _but("evidence_turned_off", body="server.stop()")
)
# The request, or the look at its port, may come first.
_GONE = "no answer|no longer listens"
_WHEN_ATTACHED = (
    _but("healthy", body="server.assert_loaded()")
    # Its process can't be seen, so only its port shows that it has gone.
    | _but("dies", body="die(server)\nserver.assert_loaded()", verdict=fails(_GONE))
    | _not(
        "its cores can't be seen from outside, and are not the run's to release",
        "off_its_cores",
        "strays",
        "leaks_a_core",
        "unverifiable_release",
        "evidence_turned_off",
    )
    | _but("real", verdict=passes("warning: .*real"))
    | _but("family", verdict=passes("warning: .*trn2"))
    | _but("lnc", body="pass", verdict=passes("warning: .*lnc"))
    | _not("the host's chip says nothing of the server's", "impossible_lnc")
    | _but("cores", body=_ITS_CORES)
    | _but("devices", body=_ITS_CORES)
)
_WHEN_HOSTED = (
    _WHEN_ATTACHED
    | _not("it ends behind SageMaker, where only its log shows that", "dies")
    | _but(
        "prints_a_secret",
        body="said = server.post('/invocations', json={'tell': 'secret'}).text\n"
        "print(said)\nraise RuntimeError(said)",
    )
    # Its instance type is known.
    | _but("real", verdict=passes())
    | _but("family", verdict=fails("runs on inf2"))
)
_AS_ITS_ENDPOINT = _not(
    "its hardware is its endpoint's",
    *("real", "family", "lnc", "cores", "devices", "too_many_cores", "too_many_devices"),
)
_WITH_CONTAINED_GPUS = (
    _not("neither the handing over of GPUs nor their evidence has a part in it", *COLUMNS)
    | _not("it has no GPU but its own", "strays")
    | _on_gpus("healthy")
    | _on_gpus("off_its_cores", verdict=fails(r"did not take GPU \d\b"))
    | _on_gpus("leaks_a_core", verdict=fails(r"release GPU \d\b"))
    | _on_gpus("real")
    | _on_gpus("too_many_cores", verdict=skips("64 GPUs"))
)

WAYS = {
    "marker": Way(_MARKER, is_shared=True),
    "marker_names_a_fixture": Way(
        """
        @pytest.fixture(scope="module")
        def made():
            return SPEC

        @pytest.mark.neuron_server("made")
        def test_it(neuron_server):
            check(neuron_server)
        """,
        on_the_tests_lease=True,
        is_shared=True,
    ),
    "launch": Way(_LAUNCH, on_the_tests_lease=True),
    "factory_in_a_fixture": Way(_WIDE_FACTORY, is_shared=True),
    "factory_in_a_test": Way(
        """
        def test_it(neuron_factory):
            with neuron_factory(SPEC) as server:
                check(server)
        """
    ),
    "group_member": Way(
        """
        FILES = [sys.executable, "-IS", "-m", "http.server", "--bind={host}", "{port}"]
        ENTRY = HTTPServer(FILES, ready_path="/", cores=0)

        @pytest.mark.neuron_server(Group({"member": SPEC, "entry": ENTRY}))
        def test_it(neuron_server):
            check(neuron_server["member"])
        """,
        is_shared=True,
    ),
    "jobs_model": Way(
        """
        EXPORT = Job(["sh", "-c", "echo {} > {out}/config.json"], cores=1)

        @pytest.mark.neuron_server(dataclasses.replace(SPEC, model=EXPORT))
        def test_it(neuron_server):
            check(neuron_server)
        """,
        is_shared=True,
    ),
    "kept": Way(
        _MARKER,
        "with_a_keeper",
        is_shared=True,
        unlike_the_rest=_WHEN_KEPT | _but("healthy", verdict=passes("kept running")),
    ),
    "kept_by_an_earlier_run": Way(
        _WIDE_FACTORY,
        "after_an_earlier_run",
        is_shared=True,
        unlike_the_rest=_WHEN_KEPT | _but("healthy", verdict=passes("reused")),
    ),
    "attached": Way(_MARKER, "attached", is_shared=True, unlike_the_rest=_WHEN_ATTACHED),
    "endpoint": Way(_MARKER, "in_an_endpoint", is_shared=True, unlike_the_rest=_WHEN_HOSTED),
    "inference_component": Way(
        _MARKER, "in_a_component", unlike_the_rest=_WHEN_HOSTED | _AS_ITS_ENDPOINT
    ),
    "own_process": Way(
        """
        @pytest.mark.neuron(own_process=True)
        def test_it():
            exec(SCRIPT, {})
        """,
        has_server=False,
        # The secret is that of another test's server, which only the parent process has seen.
        unlike_the_rest=_but("prints_a_secret", earlier_test=_EARLIER_SERVER),
    ),
    "job": Way(
        """
        def test_it(neuron_launch):
            command = [sys.executable, "-IS", "-c", SCRIPT]
            neuron_launch.run(Job(command, cores=2, env=SPEC.env))
        """,
        has_server=False,
    ),
    "docker": Way(
        _LAUNCH,
        "in_docker",
        on_the_tests_lease=True,
        unlike_the_rest=_not(
            "the blind host is written by hand, and has no devices to give to a container",
            "unverifiable_release",
            "evidence_turned_off",
        ),
    ),
    "gpus_in_docker": Way(
        _LAUNCH,
        "through_the_toolkit",
        on_the_tests_lease=True,
        unlike_the_rest=_WITH_CONTAINED_GPUS,
    ),
    "gpus_in_a_pod": Way(
        _LAUNCH, "on_a_cluster", on_the_tests_lease=True, unlike_the_rest=_WITH_CONTAINED_GPUS
    ),
    "pod": Way(
        _LAUNCH,
        "on_a_cluster",
        on_the_tests_lease=True,
        unlike_the_rest=_not("a node's marks don't say whose they are", "strays")
        # A neighbour may have taken the cores.
        | _but("unverifiable_release", verdict=passes("unverified"))
        | _not("a probe has one source, which can't be turned off", "evidence_turned_off")
        | _but("cores", verdict=fails("can't choose its cores"))
        | _but("devices", verdict=fails("can't choose its devices")),
    ),
    "pod_of_a_group": Way(
        """
        FILES = "python3 -m http.server {port}"
        ENTRY = HTTPServer(FILES, image=SPEC.image, ready_path="/", cores=0)

        @pytest.mark.neuron_server(Group({"member": SPEC, "entry": ENTRY}))
        def test_it(neuron_server):
            check(neuron_server["member"])
        """,
        "on_a_cluster",
        is_shared=True,
        unlike_the_rest=_not(
            "past its gate it is a pod as any other, and a member as any other",
            "another_model",
            "off_its_cores",
            "strays",
            "unverifiable_release",
            "evidence_turned_off",
            "error_in_a_200",
            "lnc",
        )
        | _but("cores", verdict=skips("own machine"))
        | _but("devices", verdict=skips("own machine")),
    ),
    "pod_under_dra": Way(
        _LAUNCH,
        "on_a_cluster",
        on_the_tests_lease=True,
        under_dra=True,
        unlike_the_rest=_not(
            "once it has its cores, a pod is followed and judged as in the row before",
            "dies",
            "another_model",
            "off_its_cores",
            "strays",
            "unverifiable_release",
            "evidence_turned_off",
            "error_in_a_200",
            "prints_a_secret",
        )
        | _but("lnc", host="trn2.48xlarge")
        | _but("cores", verdict=fails("can't choose its cores"))
        | _but("devices", verdict=fails("can't choose its devices")),
    ),
}


def cell(way, column):
    """The case for a way and a column, or why there is none."""
    case = WAYS[way].unlike_the_rest.get(column, COLUMNS[column])
    if isinstance(case, DoesNotApply) or WAYS[way].has_server:
        return case
    if isinstance(case.script, DoesNotApply):
        return case.script
    return case
