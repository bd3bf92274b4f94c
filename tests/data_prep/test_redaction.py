"""Only credentials are redacted, and no row is merged or spoiled by it."""

from contextlib import closing

import pytest

from tests import tiny
from tests.tiny import calls, tool, trace, user
from tooltune.config import DataConfig
from tooltune.data_prep.ledger import Ledger
from tooltune.data_prep.pipeline import prepare, read_traces, traces_at
from tooltune.data_prep.sources import resolve
from tooltune.data_prep.tool_lists import executor_for
from tooltune.legacy.reading import FIRST_RULES
from tooltune.redaction import VAULT
from tooltune.tools.executor import Session
from tooltune.trace import Call, Turn

# Made in pieces, so that no scanner takes this file for a leak.
RANDOM = "9f3a" + "c07e41b2" * 3 + "d586"
OTHER = "77c1" + "e90b3a5d" * 3 + "02f4"


def giving(name, value, schema="string", said="Go"):
    return trace([tool("f", **{name: schema})], user(said), calls(("f", {name: value})))


@pytest.fixture
def read(tmp_path):
    return lambda *traces: read_traces(tiny.write(tmp_path / "in.jsonl", traces))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("key", "invoice-2024-03-15.pdf"),
        ("key", "550e8400-e29b-41d4-a716-446655440000"),
        ("key", RANDOM),
        ("token", "CiAKGjBpNDd2Nmp2Zml2cXRw1"),
        ("next_page_token", RANDOM),
        ("secret_name", RANDOM),
        ("secretary_id", "EMP-2024-00012345"),
        ("secret", "prod-db-password-v2"),
        ("api_key", "your_api_key_here_2024"),
        ("path", "sk-learn-model-v2-final-2024.pkl"),
    ],
)
def test_what_is_not_surely_a_credential_stays(read, name, value):
    sample = giving(name, value, said=f'Use "{name}": "{value}"')
    assert read(sample)[0] == [sample]


@pytest.mark.parametrize(
    ("said", "key"),
    [
        ("Use {}", "sk-" + "proj-" + RANDOM),
        ("Use {}", "gh" + "p_" + RANDOM + "abcd"),
        ("Use {}", "AK" + "IA" + "Q7" * 8),
        ("My API key is {}.", RANDOM),
        ("Authorization: Bearer {}", RANDOM),
        ('{{"clientSecret": "{}"}}', "550e8400-e29b-41d4-a716-446655440000"),
        ("https://example.com/?access_token={}&a=1", RANDOM),
        ("-----BEGIN PRIVATE " + "KEY-----\n{}\n-----END PRIVATE " + "KEY-----", RANDOM * 2 + "\n" + OTHER),
    ],
)
def test_a_credential_is_replaced_wherever_it_stands(read, said, key):
    (found,), _ = read(giving("text", key, said=said.format(key)))
    assert found == giving("text", "REDACTED_KEY", said=said.format("REDACTED_KEY"))


def test_a_key_in_a_schemas_examples_goes_and_the_summary_counts_it(cli):
    tiny.write("in.jsonl", [giving("api_key", "x", {"type": "string", "examples": [RANDOM]})])
    assert "\nRedacted secrets in 1 records.\n" in cli("convert", "in.jsonl", "-o", "out.jsonl").out
    assert RANDOM not in str(tiny.read("out.jsonl"))
    cli("convert", "in.jsonl", "-o", "out.jsonl", "--keep-keys")
    assert RANDOM in str(tiny.read("out.jsonl"))


def test_rows_that_differ_only_in_their_keys_stay_apart(read):
    traces, report = read(*(giving("api_key", key) for key in (RANDOM, OTHER, RANDOM)))
    assert [each.turns[1].calls[0].arguments["api_key"] for each in traces] == ["REDACTED_KEY", "REDACTED_KEY_2"]
    assert report["dropped"] == {"duplicate": 1}


def test_two_keys_in_one_trace_stay_two(read):
    (found,), _ = read(giving("api_key", OTHER, said=f"Not the api key {RANDOM}."))
    assert found == giving("api_key", "REDACTED_KEY_2", said="Not the api key REDACTED_KEY.")


def test_a_key_whose_schema_has_a_pattern_gets_a_stand_in_that_fits(read):
    (found,), report = read(giving("api_key", RANDOM, {"type": "string", "pattern": "^[0-9a-f]{32}$"}))
    assert set(found.turns[1].calls[0].arguments["api_key"]) == {"0", "a"}
    assert report["repaired"] == {"api_key_redacted": 1} and read(found)[1]["repaired"] == {}


def test_an_evaluation_set_has_stand_ins_for_which_a_live_tool_gets_the_key(tmp_path):
    (found,) = traces_at(tiny.write(tmp_path / "in.jsonl", [giving("api_key", RANDOM)]))
    assert RANDOM not in repr(found)
    assert VAULT.reveal(found.turns[1].calls[0].arguments) == {"api_key": RANDOM}


def test_a_run_of_the_first_release_is_resumed_under_its_own_rules(tmp_path):
    rows = [giving("key", "invoice-2024-03-15.pdf"), trace([], user("Hi"), Turn("assistant", "Hello."))]
    sources = resolve(tiny.write(tmp_path / "in.jsonl", rows))
    drafts, _ = prepare(sources, DataConfig(), Ledger(), avoid=["hi"], rules=FIRST_RULES)
    assert [draft.trace for draft in drafts] == [giving("key", "REDACTED_KEY")]


@pytest.mark.parametrize(
    ("said", "secret"),
    [
        ("Use {}", "rk_" + "live_" + RANDOM),
        ("Use {}", "gs" + "k_" + RANDOM + OTHER),
        ("Open postgres://app:{}@db/main", "plum"),
        ("Open https://example.org/?password={}&a=1", "plum"),
        ("Post to https://hooks.slack.com/services/T01/B01/{}", RANDOM),
        ("My password is {}.", "plum42"),
        ("Change my password to {}.", "plum@home.now"),
    ],
)
def test_more_vendors_keys_and_passwords_in_text_are_replaced(read, said, secret):
    (found,), _ = read(giving("text", "x", said=said.format(secret)))
    assert found.query == said.format("REDACTED_KEY")


def test_the_address_to_which_a_password_is_sent_is_no_password(read):
    trace = giving("email", "ada@example.org", said="Send a new password to ada@example.org.")
    assert read(trace)[0] == [trace]


def test_a_password_argument_goes_though_it_is_a_word(read):
    (found,), _ = read(giving("password", "plum", said="Use plum, not plumber."))
    assert found == giving("password", "REDACTED_KEY", said="Use REDACTED_KEY, not plumber.")


def test_a_token_whose_schema_asks_for_its_prefix_is_replaced_and_so_is_the_key_beside_it(read):
    token = ".".join(["eyJ" + RANDOM, "eyJ" + OTHER, RANDOM[::-1]])
    (found,), _ = read(
        giving("jwt", token, {"type": "string", "pattern": "^eyJ"}, said=f"The api key is {OTHER[::-1]}")
    )
    assert not any(key in repr(found) for key in (RANDOM, OTHER, RANDOM[::-1], OTHER[::-1]))


def test_a_record_whose_schema_takes_no_stand_in_is_dropped(read):
    _, report = read(giving("api_key", RANDOM, {"type": "string", "pattern": "^9f3a"}), tiny.LESSONS[0])
    assert report["dropped"] == {"secret_in_call": 1}


def test_a_live_tools_huge_result_is_an_error_and_its_key_goes_back_to_it(tmp_path):
    (tmp_path / "tools.py").write_text(
        f"def dump() -> str:\n    return 'a' * 20_000_000\n\ndef key() -> str:\n    return 'api_key={OTHER}'\n\n"
        f"def check(key: str) -> bool:\n    return key == '{OTHER}'\n"
    )
    with closing(Session(executor_for([tmp_path / "tools.py"], 30))) as session:
        assert session.call(Call("dump", {})).text.startswith("Error: too_long")
        stand_in = session.call(Call("key", {})).text.removeprefix("api_key=")
        assert stand_in != OTHER and session.call(Call("check", {"key": stand_in})).text == "true"
