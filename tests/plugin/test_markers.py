import pytest
from support.trees import write


def test_with_no_hardware_marked_tests_skip_at_their_own_line_and_the_others_run(runs, tmp_path):
    runs.write(
        """
        @pytest.mark.neuron(cores=8, family="trn1")
        def test_marked(): assert False

        @pytest.mark.neuron_server("exported")
        def test_server(neuron_server): assert False

        @pytest.fixture
        def exported(): raise RuntimeError("a skip comes first")

        def test_fixture_alone(neuron_host): assert False
        def test_by_name(request): request.getfixturevalue("neuron_lease")
        def test_ordinary(): pass
        """
    )
    result = runs.pytester.runpytest(f"--neuron-root={tmp_path}", "-rs")
    result.assert_outcomes(passed=1, skipped=4)
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        ["SKIPPED*test_it.py:*: needs Neuron: 8 cores on trn1; this host has no Neuron device*"]
    )


@pytest.mark.parametrize(
    ("marker", "reason"),
    [
        ("neuron(cores=32)", "32 cores; this run may use cores 0-15 (devices 0-7)"),
        ("neuron(devices='8-9')", "devices 8-9; this run may use cores 0-15*"),
        ("neuron(family=['inf2', 'TRN2'])", "on inf2 or trn2; this host is trn1.32xlarge"),
        ("neuron(lnc=2)", "trn1 has only logical core size 1"),
        ("neuron(real=True)", "needs real Neuron hardware; this host is simulated"),
        (
            "neuron_server(VLLM('m', cores=4))",
            "trn1 can't run a server on 4 cores, only on 1, 2, 8*",
        ),
    ],
)
def test_a_skip_says_what_was_needed_and_what_is_here(runs, marker, reason):
    runs.write(f"@pytest.mark.{marker}\ndef test_it(): pass")
    result = runs.run("--neuron-devices=0-7", "-rs")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines([f"SKIPPED*{reason}"])


@pytest.mark.parametrize(
    ("marker", "complaint"),
    [
        ("neuron(core=2)", "no argument 'core'; did you mean 'cores'?*-p no:neuron"),
        ("neuron('slow')", "cores='slow'*-p no:neuron"),
        ("neuron(cores='4')", "write 4 for a count, or '4-4' for that id*"),
        ("neuron(cores=2, devices=1)", "cores or devices, not both"),
        ("neuron(family='trainium')", "not a name such as 'inf2'*"),
        ("neuron(lnc=4)", "not 1 or 2*"),
        ("neuron(real='yes')", "not True or False*"),
        ("neuron_server()", "missing a required argument*"),
        ("neuron_server(3)", "takes a spec*"),
        ("usefixtures('neuron_server')", "needs @pytest.mark.neuron_server(spec)*"),
    ],
)
def test_a_bad_marker_is_one_line_before_any_test_runs(runs, marker, complaint):
    runs.write(f"def test_first(): tell('ran')\n@pytest.mark.{marker}\ndef test_bad(): pass")
    result = runs.pytester.runpytest()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert len(list(filter(None, result.errlines))) == 1
    result.stderr.fnmatch_lines([f"ERROR: test_it.py::test_bad: *{complaint}"])
    assert not list(runs.pytester.path.glob("*.told"))


@pytest.mark.slow
def test_a_bad_marker_is_the_same_error_under_xdist(runs):
    runs.write("@pytest.mark.neuron(core=2)\ndef test_bad(): pass")
    result = runs.run("-n2")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*did you mean 'cores'*"])


@pytest.mark.slow
def test_marks_on_modules_classes_and_unittest_cases_combine(runs):
    runs.write(
        """
        import unittest
        pytestmark = pytest.mark.neuron(cores=8, family="Trn1")

        def visible(): return os.environ["NEURON_RT_VISIBLE_CORES"]
        def test_module(): assert visible() == "0-7"

        @pytest.mark.neuron(devices="2-3")
        class TestCase(unittest.TestCase):
            def test_class(self): assert visible() == "4-7"

            @pytest.mark.neuron(cores="5-5")
            def test_function(self): assert visible() == "5"
        """
    )
    runs.run("--strict-markers").assert_outcomes(passed=3)
    runs.sim = "inf2.48xlarge"
    runs.run().assert_outcomes(skipped=3)


def test_a_broken_driver_fails_only_runs_that_need_it(runs, tmp_path):
    write(tmp_path, "sys/devices/virtual/dmi/id/product_name", "trn1.2xlarge\n")
    runs.write("@pytest.mark.neuron\ndef test_marked(): pass\ndef test_ordinary(): pass")
    result = runs.pytester.runpytest(f"--neuron-root={tmp_path}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*the Neuron driver is not loaded*"])
    runs.pytester.runpytest(f"--neuron-root={tmp_path}", "-m", "not neuron").assert_outcomes(
        passed=1
    )


class TestRequire:
    PASSING = "@pytest.mark.neuron\ndef test_fits(): pass\n"

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("source", "flags", "complaint"),
        [
            (
                PASSING + "@pytest.mark.xfail\n@pytest.mark.neuron(real=True)\ndef test_it(): pass",
                [],
                "1 test skipped for want of hardware*test_it*",
            ),
            (
                PASSING + "@pytest.mark.neuron(cores=64)\ndef test_it(): pass",
                ["-n1"],
                "1 test skipped*",
            ),
            (
                PASSING
                + (
                    "@pytest.mark.neuron(cores=8)\ndef test_it(neuron_launch): "
                    "neuron_launch(VLLM('m', cores=4))"
                ),
                [],
                "1 test skipped*",
            ),
            ("def test_ordinary(): pass", [], "no Neuron test ran"),
            (PASSING, ["-k", "nothing"], "no Neuron test ran"),
            ("@pytest.mark.xfail(run=False)\n" + PASSING, [], "no Neuron test ran"),
            ("@pytest.mark.neuron\ndef test_it(): pytest.skip()", [], "no Neuron test ran"),
            (PASSING, ["--neuron-ignore-evidence=marks,pids,memory"], "*is unverified*"),
            (
                PASSING + "@pytest.fixture\ndef off(): pytest.skip()\n"
                "@pytest.mark.neuron_server(TGI('m'))\ndef test_it(off): pass",
                ["--neuron-image=tgi=candidate"],
                "*tgi=candidate was not used*",
            ),
            (PASSING, ["--neuron-image=tgi=candidate"], "*tgi=candidate was not used*"),
        ],
    )
    def test_fails_a_run_that_would_otherwise_pass(self, runs, source, flags, complaint):
        runs.write(source)
        assert runs.run(*flags).ret in (0, pytest.ExitCode.NO_TESTS_COLLECTED)
        result = runs.run("--neuron-require", *flags)
        assert result.ret == 1
        result.stdout.fnmatch_lines([f"FAILED: --neuron-require: {complaint}"])

    def test_does_not_say_that_a_test_with_an_error_was_never_tried(self, runs):
        runs.write("@pytest.mark.neuron\ndef test_it(absent): pass")
        runs.run("--neuron-require").stdout.fnmatch_lines(["*no Neuron test ran past its set-up"])

    @pytest.mark.parametrize("flag", ["--setup-plan", "--setup-only", "--fixtures-per-test"])
    def test_expects_no_test_of_a_run_that_only_looks(self, runs, flag):
        runs.write(self.PASSING)
        result = runs.run("--neuron-require", flag)
        assert (result.ret, "FAILED" in result.stdout.str()) == (0, False)

    @pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest 9")
    def test_gives_the_reason_of_a_skip_in_a_subtest(self, runs):
        runs.write(
            """
            @pytest.mark.neuron(cores=8)
            def test_it(neuron_launch, subtests):
                with subtests.test():
                    neuron_launch(VLLM("m", cores=4))
            """
        )
        runs.run("--neuron-require").stdout.fnmatch_lines(["FAILED: *test_it (needs Neuron: 4*"])

    def test_is_satisfied_by_the_simulator_and_allows_other_skips(self, runs):
        runs.write(
            self.PASSING + "@pytest.mark.skip\n@pytest.mark.neuron(cores=64)\ndef test_off(): pass"
        )
        assert runs.run("--neuron-require").ret == 0


def test_a_model_s_id_is_not_taken_for_a_fixture(runs):
    runs.write("@pytest.mark.neuron_server('Qwen/Qwen3-0.6B')\ndef test_it(): pass")
    runs.run().stderr.fnmatch_lines(["*give a spec such as VLLM('Qwen/Qwen3-0.6B')*"])


@pytest.mark.slow
def test_a_subclass_s_marker_and_a_param_s_are_the_closer_ones(runs):
    runs.write(
        """
        pytestmark = pytest.mark.neuron_server(TGI("a/module"))

        @pytest.mark.neuron(cores=1)
        @pytest.mark.neuron_server(TGI("a/base"))
        class TestBase:
            expected = ("a/base", 1)
            def test_it(self, neuron_server, neuron_lease):
                assert (neuron_server.model, len(neuron_lease.cores)) == self.expected

        @pytest.mark.neuron_server(TGI("a/sub"))
        class TestSub(TestBase):
            pytestmark = pytest.mark.neuron(cores=8)
            expected = ("a/sub", 8)

        CLOSER = [pytest.mark.neuron(cores=8), pytest.mark.neuron_server(TGI("a/param"))]

        @pytest.mark.neuron(family="trn1")
        @pytest.mark.neuron(cores=1)
        @pytest.mark.neuron_server(TGI("a/own"))
        @pytest.mark.parametrize("both", [("a/own", 1), pytest.param(("a/param", 8), marks=CLOSER)])
        def test_params(neuron_server, neuron_lease, both):
            assert (neuron_server.model, len(neuron_lease.cores)) == both
        """
    )
    runs.run().assert_outcomes(passed=4)


@pytest.mark.parametrize(("append", "cores"), [(True, 1), (False, 8)])
def test_a_marker_added_by_a_hook_ranks_as_it_does_in_pytest(runs, append, cores):
    runs.pytester.makeconftest(
        f"""
        import pytest
        def pytest_itemcollected(item): item.add_marker(pytest.mark.neuron(cores=8), {append})
        """
    )
    runs.write(
        "@pytest.mark.neuron(cores=1)\n"
        f"def test_it(neuron_lease): assert len(neuron_lease.cores) == {cores}"
    )
    runs.run().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "markers",
    [("neuron(cores=1)", "neuron(8)"), ("neuron_server(TGI('a'))", "neuron_server(TGI('b'))")],
)
def test_two_markers_in_one_place_must_agree(runs, markers):
    runs.write("".join(f"@pytest.mark.{marker}\n" for marker in markers) + "def test_it(): pass")
    result = runs.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*markers in one place disagree on *; keep one*"])
