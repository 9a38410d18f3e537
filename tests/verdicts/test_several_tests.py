"""A verdict holds for each test that uses a server, and each test's marker is its own."""

from dataclasses import replace

import pytest
from verdicts.table import WAYS, DoesNotApply, cell, fails, passes
from verdicts.trial import Trial

SHARED = [
    name
    for name, way in WAYS.items()
    if way.is_shared and not isinstance(cell(name, "another_model"), DoesNotApply)
]
TWICE = """
    @pytest.fixture(autouse=True, params=["first", "second"])
    def _twice():
        pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", SHARED)
def test_each_test_on_a_shared_server_gets_its_fault(request, way):
    case = cell(way, "another_model")
    seen = Trial(request, WAYS[way], case).run(more_source=TWICE)
    seen.assert_test("test_it[first]", case.verdict)
    seen.assert_test("test_it[second]", case.verdict)
    assert seen.status == 1


@pytest.mark.slow
@pytest.mark.parametrize("column", ["off_its_cores", "strays"])
def test_what_one_test_caught_does_not_excuse_the_next(request, column):
    body = "with pytest.raises(AssertionError):\n    server.assert_cores_in_use()"
    later = """
        def test_later(service):
            pass
    """
    case = replace(cell("factory_in_a_fixture", column), body=body)
    seen = Trial(request, WAYS["factory_in_a_fixture"], case).run(more_source=later)
    seen.assert_test("test_it", passes())
    seen.assert_test("test_later", case.verdict)
    assert seen.status == 1


@pytest.mark.slow
def test_a_test_that_does_not_use_the_server_is_spared(request):
    later = """
        def test_later(neuron_lease):
            pass
    """
    case = cell("factory_in_a_fixture", "another_model")
    seen = Trial(request, WAYS["factory_in_a_fixture"], case).run(more_source=later)
    seen.assert_verdict(case.verdict)
    seen.assert_test("test_later", passes())


def test_a_wide_fixtures_server_is_refused_to_a_test_of_another_core_size(request):
    later = """
        @pytest.mark.neuron(lnc=2)
        def test_later(service):
            pass
    """
    case = cell("factory_in_a_fixture", "lnc")
    seen = Trial(request, WAYS["factory_in_a_fixture"], case).run(more_source=later)
    seen.assert_test("test_it", passes())
    seen.assert_test("test_later", fails("lnc|core size", "service"))
    assert seen.status == 1
