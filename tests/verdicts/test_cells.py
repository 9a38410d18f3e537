"""Each cell of the table, as a run of its own."""

import pytest
from verdicts.table import COLUMNS, WAYS, Case, cell
from verdicts.trial import Trial, assert_says

# What `make test` runs: each column once, and each way that needs no engine.
QUICK = {
    ("marker", "healthy"),
    ("marker", "off_its_cores"),
    ("marker_names_a_fixture", "strays"),
    ("marker_names_a_fixture", "cores"),
    ("launch", "unverifiable_release"),
    ("launch", "evidence_turned_off"),
    ("factory_in_a_fixture", "dies"),
    ("factory_in_a_fixture", "lnc"),
    ("factory_in_a_fixture", "prints_a_secret"),
    ("factory_in_a_test", "family"),
    ("factory_in_a_test", "impossible_lnc"),
    ("group_member", "another_model"),
    ("jobs_model", "error_in_a_200"),
    ("kept", "another_model"),
    ("attached", "real"),
    ("inference_component", "another_model"),
    ("own_process", "devices"),
    ("job", "leaks_a_core"),
}


def cells():
    for way in WAYS:
        for column in COLUMNS:
            if not isinstance(cell(way, column), Case):
                continue
            marks = []
            if (way, column) not in QUICK:
                marks.append(pytest.mark.slow)
            if WAYS[way].place == "on_a_cluster":
                dra = cell(way, column).host if WAYS[way].under_dra else None
                marks.append(pytest.mark.cluster(dra=dra))
            yield pytest.param(way, column, marks=marks)


@pytest.mark.parametrize(("way", "column"), list(cells()))
def test_cell(request, way, column):
    case = cell(way, column)
    Trial(request, WAYS[way], case).run().assert_verdict(case.verdict)


@pytest.mark.parametrize(
    ("column", "word"),
    [
        ("real", "real"),
        pytest.param("family", "trn2", marks=pytest.mark.slow),
        pytest.param("lnc", "lnc", marks=pytest.mark.slow),
    ],
)
def test_what_an_attached_server_cannot_show_fails_where_hardware_is_required(
    request, column, word
):
    seen = Trial(request, WAYS["attached"], cell("attached", column)).run("--neuron-require")
    assert seen.status == 1
    assert_says(seen.output, [f"(?m)^(E|FAILED|ERROR).*{word}"])


@pytest.mark.slow
def test_an_attached_server_passes_where_hardware_is_required(request):
    case = cell("attached", "healthy")
    Trial(request, WAYS["attached"], case).run("--neuron-require").assert_verdict(case.verdict)
