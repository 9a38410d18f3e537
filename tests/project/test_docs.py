import re
import shutil

import pytest
import yaml
from support.images import CHECKOUT

from pytest_neuron.gate import policy

PAGES = [CHECKOUT / name for name in ("README.md", "markers.md", "CHANGELOG.md")]
PAGES += sorted(CHECKOUT.glob("docs/**/*.md"))

# The pages that have Python examples. Fewer would mean that one was lost, or is no longer run.
EXAMPLES = {
    "README.md": 1,
    "markers.md": 3,
    "api.md": 1,
    "attach.md": 1,
    "troubleshooting.md": 1,
    "checks.md": 3,
    "compose.md": 2,
    "embeddings-chat-lora.md": 2,
    "gate.md": 1,
    "gpu-references.md": 2,
    "groups.md": 2,
    "http-server.md": 1,
    "jobs.md": 3,
    "keep.md": 1,
    "kubernetes.md": 1,
    "manifests.md": 1,
    "marking-tests.md": 3,
    "references.md": 1,
    "sagemaker.md": 1,
    "sharing-servers.md": 2,
    "simulator.md": 1,
    "tgi.md": 1,
    "torchserve.md": 1,
    "tutorial.md": 1,
    "verdicts.md": 1,
    "vllm.md": 1,
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


# The simulator can't run the examples that are marked `py`: the tests of Dynamo and SageMaker do.
SIMULATED = [page for page in PAGES if blocks(page, "python")]
HOSTS = {"kubernetes.md": "trn2.48xlarge", "gpus.md": "p5.48xlarge"}


@pytest.mark.slow
@pytest.mark.parametrize("page", SIMULATED, ids=lambda page: page.name)
def test_the_examples_run(runs, page, monkeypatch, request):
    if any("assert_batch_consistent" in source for source in blocks(page, "python")):
        request.getfixturevalue("_slow_tokens")
    if any(".from_compose(" in source for source in blocks(page, "python")):
        request.getfixturevalue("_compose")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)  # pytester has moved the home folder
    for folder in ("examples/compose", "examples/manifests", "examples/routers"):
        shutil.copytree(CHECKOUT / folder, runs.pytester.path / folder)
    tests = 0
    for number, source in enumerate(blocks(page, "python")):
        if "import openai" in source:
            pytest.importorskip("openai")
        name = "conftest" if "def pytest_" in source else f"test_{number}"
        runs.pytester.makepyfile(**{name: source})
        tests += source.count("def test_")
    runs.write("@pytest.mark.neuron_server(VLLM('m'))\ndef test_with_that_conftest(): pass")
    chip = [f"--neuron-sim={HOSTS[page.name]}"] if page.name in HOSTS else []
    result = runs.run_apart("--neuron-devices=0-7", "--strict-markers", "-v", *chip)
    outcomes = result.parseoutcomes()
    assert result.ret == 0
    source = "".join(blocks(page, "python"))
    # A whole compose file needs Docker, so tests/engine runs those examples.
    in_docker = source.count("Group.from_compose(")
    # A check that doesn't apply skips.
    checks = sum(bool(re.search(r"::test_serves\[.* SKIPPED", line)) for line in result.outlines)
    not_simulated = source.count("real=True") + in_docker
    assert outcomes.get("skipped", 0) - checks == not_simulated
    assert outcomes["passed"] >= tests - not_simulated


def test_no_example_is_missing():
    found = {page.name: len(blocks(page, "python")) for page in PAGES}
    assert [name for name, least in EXAMPLES.items() if found.get(name, 0) < least] == []


def pages_under(entry):
    if isinstance(entry, str):
        return [CHECKOUT / entry]
    if isinstance(entry, dict):
        entry = entry.values()
    return [page for child in entry for page in pages_under(child)]


def test_the_navigation_has_each_page_once():
    navigation = yaml.safe_load((CHECKOUT / "mkdocs.yml").read_text())["nav"]
    assert sorted(pages_under(navigation)) == sorted(PAGES)


def test_the_tutorial_catches_the_wrong_batch_size_as_it_shows(runs, monkeypatch):
    page = CHECKOUT / "docs/guides/tutorial.md"
    runs.pytester.makepyfile(*blocks(page, "python"))
    monkeypatch.setenv("NEURON_SIM_FAULT", "wrong-batch-size")
    result = runs.run("--tb=short", "-k", "loaded or settings")
    result.assert_outcomes(passed=1, failed=1)
    shown = re.findall(r"(?m)^E .*", page.read_text())
    assert [line for line in result.outlines if line.startswith("E ")] == shown


@pytest.mark.slow
def test_the_settings_and_policy_examples_are_read(runs):
    (runs.pytester.path / "policy.yaml").write_text(
        *blocks(CHECKOUT / "docs/guides/gate.md", "yaml")
    )
    assert policy.load(runs.pytester.path / "policy.yaml").accept[0].detail == "batch_size 4 -> 8"
    runs.pytester.makepyprojecttoml(*blocks(CHECKOUT / "docs/reference/command-line.md", "toml"))
    runs.write(
        "@pytest.mark.neuron_server(VLLM('m'))\ndef test_it(neuron_host): assert "
        "len(neuron_host.cores) == 16"
    )
    assert runs.run("--neuron-require").ret == 0


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
