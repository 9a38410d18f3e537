"""Secrets reach no output."""

import shlex
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_neuron import TGI
from pytest_neuron.util.redaction import Redactor, is_secret

SECRET_NAMES = """HF_TOKEN HF_TOKEN_PROD AWS_BEARER_TOKEN_BEDROCK OPENAI_KEY API_KEYS PGPASSWORD
    DB_PASS MYSQL_PWD GITHUB_PAT AWS_ACCESS_KEY_ID SSH_PASSPHRASE REGISTRY_AUTH clientSecret
    AUTH_TOKENS WANDB_APIKEY --api-key --hf_token MAX_API_KEY BOS_SECRET_KEY MAX_DB_PASS KEY_2
    SLACK_WEBHOOK_URL AZURE_STORAGE_CONNECTION_STRING API_KEY_OPENAI SECRET_KEY_BASE"""
OTHER_NAMES = """MAX_TOTAL_TOKENS TOKENIZERS_PARALLELISM PWD OLDPWD PATH SSH_AUTH_SOCK CACHE_KEY
    HF_TOKEN_PATH TS_DISABLE_TOKEN_AUTHORIZATION KEYBOARD --max-num-batched-tokens AUTH_USER
    NEURON_TOKEN_GEN_BUCKETS AUTH_HOST KEY_PREFIX --token-generation-buckets ROUTING_KEY
    --ssl-keyfile API_KEY_FILE MAX_SESSION_TOKENS"""


def test_the_names_that_people_use():
    assert [name for name in SECRET_NAMES.split() if not is_secret(name)] == []
    assert [name for name in OTHER_NAMES.split() if is_secret(name)] == []


@given(
    st.sampled_from(["", "MAX_", "BOS_", "DISABLE_", "S3_", "--cache-", "my_"]),
    st.sampled_from(["TOKEN", "secret", "PASSWD", "CREDENTIALS", "API_KEY", "private-key"]),
    st.sampled_from(["", "_ID", "_ACCESS_KEY", "-key", "_VALUE", "_READ", "_WRITE", "_12"]),
)
def test_the_surest_names_are_secret_whatever_comes_first(first, word, suffix):
    assert is_secret(first + word + suffix)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://bob:pw@host/a@b", "https://bob:***@host/a@b"),
        ("redis://:p@ss@host:6379", "redis://:***@host:6379"),
        ("https://ghp_0123456789abcdefghij@host", "https://***@host"),
        ("https://host/m?sig=abc&v=1", "https://host/m?sig=***&v=1"),
        ("Authorization: Bearer 0123456789abcdef", "Authorization: Bearer ***"),
        ("http://host:8000/a by bob@host", "http://host:8000/a by bob@host"),
        ("ssh://git@host/repo", "ssh://git@host/repo"),
        ("postgres://u:pa/ss+word@h/db", "postgres://u:***@h/db"),
        ("https://u:it's@secret@h/", "https://u:***@h/"),
        ("Authorization: Basic dXNlcjpwdw==", "Authorization: Basic ***"),
        ("{'authorization': 'Basic dXNlcjpwdw=='}", "{'authorization': 'Basic ***'}"),
        ("Basic authentication is off", "Basic authentication is off"),
        (
            "http://host:8000/m@v1 http://[::1]:80/m@v1",
            "http://host:8000/m@v1 http://[::1]:80/m@v1",
        ),
        ("['http://host:80','bob@host']", "['http://host:80','bob@host']"),
    ],
)
def test_secrets_that_are_known_by_their_shape(text, shown):
    assert Redactor()(text) == shown


def test_a_secret_is_masked_as_programs_print_it():
    redact = Redactor({"KEY": "line one\\x\nline two", "PROXY": "http://bob:p%40ssword@host"})
    assert redact(repr("line one\\x\nline two")) == "'***'"
    assert redact("line two, p@ssword") == "***, ***"


def test_a_secret_is_masked_as_a_shell_script_holds_it():
    url = "https://bob:it's-secret@host"
    assert Redactor({"PROXY": url})(shlex.quote(url)) == "'https://bob:***@host'"


def test_the_key_in_a_connection_string_is_masked_alone():
    redact = Redactor({"DB_CONNECTION_STRING": "AccountName=models;AccountKey=c2VjcmV0=="})
    assert redact("models, c2VjcmV0==") == "models, ***"


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "first-key", "second-key", "--served-model-name", "visible"],
        ["sh", "-c", "serve --api_key $KEY 'first-key' \\\n second-key && visible"],
        ["sh", "-c", "serve --api-key first-key second-key\nvisible"],
        ["--api-key=first-key", "--hf-token", "second-key", "visible"],
    ],
)
def test_every_key_of_a_flag_is_masked_and_no_other_word(words):
    redact = Redactor()
    redact.add_flags(words)
    assert redact("first-key second-key visible") == "*** *** visible"


@given(st.text("abcdef0123456789", min_size=30, max_size=90), st.integers(4, 14))
def test_a_shortened_secret_is_masked(secret, kept):
    shortened = f"'{secret[:kept]}...{secret[-kept:]}' and {secret[5:25]}"
    shown = Redactor({"TOKEN": secret}).even_in_pieces(shortened)
    assert shown.startswith("'***...***' and ***")
    assert len(shown) < 20 + 12


@given(st.integers(0, 99), st.text("xyé\udc80 ", max_size=9), st.text("xyé ", max_size=9))
def test_each_of_many_secrets_is_masked_wherever_it_lies(which, before, after):
    secrets = [f"<{number:02}ü{'-' * (1 + number % 16)}>" for number in range(100)]
    redact = Redactor()
    redact.add(*secrets)
    assert redact(before + secrets[which] + after) == f"{before}***{after}"
    assert redact(before + secrets[which][1:] + after) == before + secrets[which][1:] + after


def test_a_secret_that_holds_another_is_masked_whole():
    assert Redactor({"A_KEY": "middle", "B_KEY": "the middle one"})("the middle one") == "***"


def test_a_spec_does_not_show_a_url_s_password():
    assert "hunter" not in repr(TGI("m", env={"HTTPS_PROXY": "http://bob:hunter@proxy"}))


@pytest.mark.slow
def test_in_every_output_of_a_run(runs, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "SEKRIT-skip")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "SEKRIT" + "0123456789" * 40 + "SEKRIT")
    runs.write(
        """
        WORD = "SEK" + "RIT"
        ENV = {"PGPASSWORD": f"{WORD}-pg", "MODEL_URL": f"https://bob:{WORD}-url@models.example"}

        @pytest.mark.neuron_server(HTTPServer(["sh", "-c", "env; exit 1 # {port}"], env=ENV))
        def test_load(): pass

        @pytest.mark.neuron
        class TestOthers:
            def test_skip(self): pytest.skip(os.environ["MY_API_KEY"])
            def test_xfail(self): pytest.xfail(os.environ["MY_API_KEY"])
            def test_long(self): assert os.environ["AWS_SESSION_TOKEN"] == ""
            def test_property(self, record_property): record_property("k", os.environ["MY_API_KEY"])
        """
    )
    flags = ("-rA", "--junitxml=j.xml", "-o", "junit_family=xunit1", "--neuron-log-dir=logs")
    result, _ = runs.report(*flags)
    result.assert_outcomes(errors=1, skipped=1, xfailed=1, failed=1, passed=1)
    saved = list(runs.pytester.path.glob("logs/*/*"))
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in saved} == {
        "server.log": 0o600,
        "start.sh": 0o600,
        "serve.sh": 0o600,
        "neuron-ls.json": 0o600,
    }
    files = [*saved, runs.pytester.path / "j.xml", runs.pytester.path / "report.json"]
    for text in (result.stdout.str(), *(path.read_text() for path in files)):
        assert "SEKRIT" not in text
