import os
import xml.etree.ElementTree as xml

import pytest


def starts(report):
    return [server["name"] for server in report["servers"]]


@pytest.mark.slow
def test_equal_specs_share_one_server_across_files_and_keep_their_order(runs):
    source = """
        @pytest.mark.neuron_server(TGI("a", env={"X": 1}))
        def test_a(neuron_server): pass
        def test_plain(): assert "NEURON_RT_VISIBLE_CORES" not in os.environ
        @pytest.mark.parametrize("neuron_server", [VLLM("b")], indirect=True)
        def test_b(neuron_server): pass
    """
    runs.write(source, "test_1")
    runs.write(source, "test_2")
    result, report = runs.report("--neuron-devices=0")
    result.assert_outcomes(passed=6)
    assert starts(report) == ["tgi a", "vllm b"]
    order = [test["id"][5] + test["id"].split("::test_")[1][0] for test in report["tests"]]
    assert order == ["1a", "2a", "1p", "1b", "2b", "2p"]
    assert "NEURON_RT_VISIBLE_CORES" not in os.environ


@pytest.mark.slow
def test_a_server_that_was_killed_or_died_is_started_again(runs):
    runs.write(
        """
        pytestmark = pytest.mark.neuron_server(VLLM("m"))

        def test_kills(neuron_server): neuron_server.kill()

        def test_sees_it_die(neuron_server):
            os.kill(int(neuron_server.wait_for_log(r"pid=(\\d+)")[1]), 9)
            neuron_server.wait_for_log("never")

        def test_after(neuron_server): neuron_server.assert_loaded()
        """
    )
    result, report = runs.report()
    result.assert_outcomes(passed=2, failed=1)
    assert len(starts(report)) == 3
    result.stdout.fnmatch_lines(
        ["*a server died during this test*", "vllm m exited with code 137 after it was ready"]
    )


@pytest.mark.slow
def test_a_failed_start_is_tried_once_and_shown_without_our_frames(runs):
    runs.write(
        """
        BAD = VLLM("m", env=fault("worker-crash"))
        @pytest.mark.parametrize("n", range(3))
        @pytest.mark.neuron_server(BAD)
        def test_shared(n): pass

        def test_private(neuron_launch): neuron_launch(BAD)

        @pytest.mark.neuron_server(TGI("m"))
        def test_healthy(): pass
        """
    )
    result, report = runs.report("--neuron-log-dir=logs", "--tb=long")
    result.assert_outcomes(errors=3, failed=1, passed=1)
    assert len(starts(report)) == 3
    result.stdout.fnmatch_lines(
        ["LoadError: vllm m *", "*cause:*worker-crash (defect)", "*was not started again*"]
    )
    result.stdout.no_fnmatch_line("*pytest_neuron/*.py*")
    kept = list(runs.pytester.path.glob("logs/*/server.log"))
    assert [path.parent.name[:4] for path in kept] == ["vllm"] * 2
    assert {test["cause"] for test in report["tests"][:4]} == {"worker-crash"}


@pytest.mark.slow
def test_a_fixture_can_make_the_spec_on_the_marker_s_cores(runs):
    runs.write(
        """
        pytestmark = [pytest.mark.neuron_server("exported"), pytest.mark.neuron(cores=8)]

        @pytest.fixture(scope="module", params=[2, 4])
        def exported(request, tmp_path_factory):
            assert os.environ["NEURON_RT_VISIBLE_CORES"] == "0-7"
            return VLLM(tmp_path_factory.mktemp("model"), cores=8, batch_size=request.param)

        def test_one(neuron_server, exported): neuron_server.assert_batch_size(exported.batch_size)
        def test_two(neuron_server, exported): neuron_server.assert_batch_size(exported.batch_size)
        """
    )
    result, report = runs.report()
    result.assert_outcomes(passed=4)
    assert len(starts(report)) == 2


@pytest.mark.slow
def test_a_shared_server_and_cores_of_the_test_s_own(runs):
    runs.write(
        """
        pytestmark = pytest.mark.neuron_server(VLLM("m", cores=2))

        def test_no_extra(neuron_server, neuron_lease, neuron_launch):
            assert neuron_lease.cores == neuron_server.lease.cores
            with pytest.raises(NeuronError, match=r"neuron\\(cores=N\\)"):
                neuron_launch(TGI("other"))

        @pytest.mark.neuron(cores=2)
        def test_extra(neuron_server, neuron_lease, neuron_launch):
            assert not set(neuron_lease.cores) & set(neuron_server.lease.cores)
            assert neuron_launch(TGI("other")).lease.cores == neuron_lease.cores

        @pytest.mark.neuron(cores="0-1")
        def test_wants_the_server_s_cores(neuron_server, neuron_lease):
            assert (neuron_lease.cores, neuron_server.lease.cores) == ((0, 1), (2, 3))
        """
    )
    result, report = runs.report()
    result.assert_outcomes(passed=3)
    assert starts(report) == ["vllm m", "tgi other", "vllm m"]


@pytest.mark.slow
def test_private_servers_share_out_the_lease(runs):
    runs.write(
        """
        @pytest.mark.neuron(cores=4)
        def test_it(neuron_launch, neuron_lease):
            first, second = neuron_launch(TGI("a")), neuron_launch(TGI("b"))
            assert (first.lease.cores, second.lease.cores) == ((0, 1), (2, 3))
            with pytest.raises(NeuronError, match=r"else runs on.*neuron\\(cores=6\\)"):
                neuron_launch(TGI("c"))
            with pytest.raises(NeuronError, match=r"lease is cores 0-3.*neuron\\(cores=8\\)"):
                neuron_launch(TGI("c", cores=8))
            with pytest.raises(AssertionError, match="still runs"):
                neuron_lease.assert_cores_released()
            first.stop()
            second.stop()
            neuron_lease.assert_cores_released()
            assert neuron_launch(TGI("b")).lease.cores == (2, 3)
        """
    )
    result, report = runs.report()
    result.assert_outcomes(passed=1)
    assert [server["release"] for server in report["servers"]] == ["free"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-n1"]])
@pytest.mark.parametrize("marker", ["", "@pytest.mark.xfail"])
def test_a_stuck_core_fails_the_run_names_its_server_and_is_avoided(runs, marker, flags):
    runs.write(
        f"""
        {marker}
        @pytest.mark.neuron_server(VLLM("leaky", env=fault("stuck-core")))
        def test_leaks(neuron_server): pass

        def test_next(neuron_lease): assert neuron_lease.cores == (2, 3)

        @pytest.mark.neuron(cores="0-0")
        def test_needs_that_core(): pass
        """
    )
    result = runs.run("--neuron-release-timeout=0", "-k", "leaks", *flags)
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        ["*ERROR at teardown of test_leaks*", "FAILED: vllm leaky did not release cores 0-1*"]
    )

    later = runs.run("-k", "not leaks")
    later.assert_outcomes(passed=1, errors=1)
    later.stdout.fnmatch_lines(
        ["LeaseError: *blocked: cores 0-1 leaked by vllm leaky in test_it.py::test_leaks*"]
    )


def test_a_leak_that_the_test_catches_still_fails_the_run(runs):
    runs.write(
        """
        def test_it(neuron_launch):
            server = neuron_launch(TGI("m", env=fault("stuck-core")))
            server.stop()
            with pytest.raises(AssertionError):
                server.assert_cores_released()
        """
    )
    runs.run("--neuron-release-timeout=0").assert_outcomes(passed=1, errors=1)


def test_an_unverified_release_returns_the_cores_and_says_so(runs):
    runs.write(
        "@pytest.mark.parametrize('n', range(2))\ndef test_it(n, neuron_lease): assert "
        "neuron_lease.cores == (0, 1)"
    )
    result = runs.run("--neuron-ignore-evidence=marks pids", "--neuron-ignore-evidence=memory")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(
        ["warning: the release of * on cores 0-1 is unverified:", "*(and 1 more like it)"]
    )


@pytest.mark.slow
def test_a_simulated_pass_says_so_in_the_header_the_summary_junit_and_the_report(runs):
    runs.write("@pytest.mark.neuron_server(TGI('m', batch_size=4))\ndef test_it(): pass")
    result, report = runs.report("--junitxml=junit.xml", "-n1", "-W", "error")
    result.stdout.fnmatch_lines(
        [
            "neuron: SIMULATED trn1.32xlarge*",
            "*= neuron (SIMULATED*",
            "tgi m * 0-1 * 4 * 4 * free",
            "core time over *: testing *%, loading *%*",
        ]
    )
    assert report["simulated"] is True
    found = {p.get("name"): p.get("value") for p in xml.parse("junit.xml").iter("property")}
    expected = {
        "neuron_simulated": "true",
        "neuron_cores": "0-1",
        "neuron_batch_size": "4",
        "neuron_release": "free",
    }
    assert expected.items() <= found.items()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-n1"]])
def test_a_long_start_prints_its_phase(runs, flags):
    runs.write(
        """
        @pytest.mark.neuron_server(VLLM("m", env={"NEURON_SIM_COMPILE_SECONDS": 600}))
        def test_it(): pass
        """
    )
    child = runs.start("--neuron-progress=0.01", *flags)
    line = next(
        line for line in child.stdout if line.rstrip().endswith("compiling (test_it.py::test_it)")
    )
    assert "vllm m on cores 0-1" in line


def test_a_user_s_signatures_name_their_own_causes(runs):
    runs.pytester.makeconftest(
        """
        from pytest_neuron import Signature
        def pytest_neuron_signatures():
            return [Signature("licence-expired", ["licence*has expired"], remedy="Renew it.")]
        """
    )
    runs.write(
        "@pytest.mark.neuron_server(HTTPServer(['echo', 'Licence 7 has expired', "
        "'{port}']))\ndef test_it(): pass"
    )
    runs.run().stdout.fnmatch_lines(["*cause: *licence-expired*", "*remedy: *Renew it."])


@pytest.mark.slow
def test_a_planted_token_appears_nowhere(runs, monkeypatch):
    from support.waiting import command_lines

    planted = ["planted-" + word for word in ("inherited", "in-spec", "in-args")]
    monkeypatch.setenv("HF_TOKEN", planted[0])
    runs.write(
        """
        ARGS = ["--api-key", "planted-" + "in-args"]
        SPEC = VLLM("m", env={"HF_API_KEY": "planted-" + "in-spec"}, args=ARGS)

        def test_it(neuron_launch, neuron_lease):
            spec, env = SPEC, dict(neuron_lease.env)
            with neuron_launch(spec) as server:
                assert server.generate("the key is used", 1).text
                tell("running")
                hear("listed")
            holder = neuron_launch(TGI("takes the cores", cores=1, env=fault("stray-core")))
            print(env["HF_TOKEN"])
            neuron_launch(VLLM("m", cores=1, env=SPEC.env))  # the runtime dumps its environment
        """
    )
    child = runs.start(
        "-l",
        "--tb=long",
        "-vv",
        "--junitxml=junit.xml",
        "-o",
        "junit_logging=all",
        "--neuron-report=r.json",
        "--neuron-log-dir=logs",
    )
    runs.hear("running")
    seen = command_lines()
    runs.tell("listed")
    seen.append(child.communicate(timeout=120)[0])
    files = [
        *runs.pytester.path.glob("logs/*/*"),
        *runs.pytester.path.glob("*.xml"),
        runs.pytester.path / "r.json",
    ]
    seen += [path.read_text() for path in files]
    assert any("HF_TOKEN=***" in text for text in seen)
    assert [text for text in seen if any(token in text for token in planted)] == []


def test_a_server_is_not_started_on_cores_that_the_last_one_left_held(runs):
    runs.write(
        """
        @pytest.mark.neuron(cores=2)
        def test_it(neuron_launch):
            neuron_launch(TGI("first", env=fault("stuck-core"))).stop()
            neuron_launch(TGI("second"))
        """
    )
    runs.run("--neuron-release-timeout=0").stdout.fnmatch_lines(
        ["*tgi second can't start: tgi first did not release cores 0-1*"]
    )


@pytest.mark.slow
def test_a_server_ends_with_the_fixture_that_made_its_spec(runs):
    runs.write(
        """
        @pytest.fixture(scope="module", params=["good", "broken", "mended"])
        def variant(request): return request.param

        @pytest.fixture(scope="module")
        def exported(variant):
            serve = f"exec {sys.executable} -m http.server -b 127.0.0.1 $1"
            (HERE / "serve").write_text("exit 3" if variant == "broken" else serve)
            return HTTPServer(["sh", HERE / "serve", "{port}"], ready_path="/")

        @pytest.mark.neuron
        @pytest.mark.neuron_server("exported")
        def test_it(exported, neuron_server): neuron_server.assert_loaded()
        """
    )
    outcomes = [test["outcome"] for test in runs.report()[1]["tests"]]
    assert outcomes == ["passed", "error", "passed"]


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["module", "session"])
def test_a_fixture_has_the_cores_to_itself_after_a_namesake_s_server(runs, scope):
    source = f"""
        SERVERS = vars(pytest).setdefault("servers_so_far", [])

        @pytest.fixture(scope="{scope}")
        def exported():
            assert all(server.exit_code is not None for server in SERVERS)
            return TGI("m")

        @pytest.mark.neuron_server("exported")
        def test_it(neuron_server): SERVERS.append(neuron_server)
        """
    runs.write(source, "test_a")
    runs.write(source, "test_b")
    runs.run_apart().assert_outcomes(passed=2)


def test_a_suite_s_own_fixture_does_not_stand_in_for_the_marker_s_server(runs):
    runs.write(
        """
        @pytest.fixture
        def neuron_server(): pass

        @pytest.mark.neuron_server(TGI("m"))
        def test_it(): pass
        """
    )
    result = runs.run()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*the suite has its own fixture called neuron_server*"])
