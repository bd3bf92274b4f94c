"""Hosted models' refusals, replayed in the shapes that their users report."""

import time

import pytest

from tests import standins, tiny
from tests.inference.test_endpoint import right, score  # noqa: F401
from tooltune.config import EndpointConfig, TargetConfig
from tooltune.formats.base import EDITION
from tooltune.formats.grammar import Constraint
from tooltune.inference import endpoint
from tooltune.inference.endpoint import EndpointPolicy
from tooltune.inference.request import Request, Sampling
from tooltune.trace import Turn


def claude(body):
    if {"temperature", "top_p"} <= body.keys():
        return standins.refusal("`temperature` and `top_p` cannot both be specified for this model.")
    if "response_format" in body:
        return standins.refusal("response_format.json_schema.strict: Field required")
    return None


def gemini(body):
    if "seed" in body:
        return 400, [{"error": {"code": 400, "message": 'Unknown name "seed": Cannot find field.'}}]
    return None


def reasoning(body):
    if "max_tokens" in body:
        return standins.refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    for option in {"temperature", "top_p"} & body.keys():
        return standins.refusal(f"Unsupported parameter: '{option}'.", option)
    return None


def ask(vendor, *texts, **options):
    """The replies to a teacher's kind of request, and the bodies that were sent."""
    sent = []

    def answer(body, _):
        sent.append(body)
        return vendor(body) or standins.completion("Fine.")

    constraint = Constraint(may_call=False, answer={"type": "object"})
    requests = [Request((), (tiny.user(text),), constraint, sampling=Sampling(9, 0.7, 0.95, 1)) for text in texts]
    with standins.chat_endpoint(answer) as url:
        config = EndpointConfig(url, "m", native_tools=True, concurrency=1, retries=0, options=options)
        replies = dict(EndpointPolicy(config, TargetConfig("native"), "m", EDITION).replies(requests))
    return [replies[index] for index in range(len(texts))], sent


@pytest.mark.parametrize(
    "vendor, kept",
    [
        (claude, {"temperature", "max_tokens", "seed"}),
        (gemini, {"temperature", "top_p", "max_tokens", "response_format"}),
        (reasoning, {"max_completion_tokens", "seed", "response_format"}),
    ],
)
def test_only_what_a_vendor_refuses_is_left_out(vendor, kept):
    replies, sent = ask(vendor, "one", "two")
    assert [reply.content for reply in replies] == ["Fine.", "Fine."]
    (second,) = [body for body in sent if body["messages"][0]["content"] == "two"]
    assert second.keys() - {"model", "messages"} == kept


def test_an_error_that_quotes_the_request_changes_no_later_one():
    def quoting(body):
        return (422, {"detail": "bad message", "input": body}) if body["messages"][0]["content"] == "bad" else None

    replies, sent = ask(quoting, "bad", "good")
    assert [reply.status for reply in replies] == ["failed", "ok"] and sent[-1].keys() == sent[0].keys()


@pytest.mark.parametrize(
    "refusal",
    [
        (400, {"error": {"code": "content_filter", "message": "The prompt was filtered."}}),
        (403, {"error": {"code": 403, "message": "Flagged.", "metadata": {"reasons": ["violence"]}}}),
    ],
)
def test_a_filter_costs_one_prompt(refusal):
    replies, _ = ask(lambda body: refusal if body["messages"][0]["content"] == "bad" else None, "bad", "good")
    assert [(reply.status, reply.filtered) for reply in replies] == [("failed", True), ("ok", False)]


def test_options_add_and_remove_fields_and_name_the_evaluation(score):  # noqa: F811
    sent = []
    options = ["eval.endpoint.options.reasoning_effort=none", "eval.endpoint.options.temperature=null"]
    with standins.chat_endpoint(lambda body, _: sent.append(body) or right(body)) as url:
        score(url, *options)
        assert "another model" in score(url, code=2).err
    (body,) = sent
    assert body["reasoning_effort"] == "none" and "temperature" not in body


def test_gemini_gets_its_own_signature_back_and_a_stand_in_for_a_call_that_it_did_not_make():
    signatures = []

    def answer(body, _):
        steps = [message["tool_calls"] for message in body["messages"] if message.get("tool_calls")]
        if not all("extra_content" in step[0] for step in steps):
            return standins.refusal("Function call is missing a thought_signature in functionCall parts.")
        signatures.append([step[0]["extra_content"]["google"]["thought_signature"] for step in steps])
        call = {
            "function": {"name": "ping", "arguments": "{}"},
            "extra_content": {"google": {"thought_signature": "c2ln"}},
        }
        return standins.completion(tool_calls=[call])

    turns = (tiny.user("Ping twice."), tiny.calls(("ping", {})), Turn("tool", "pong"))
    with standins.chat_endpoint(answer) as url:
        config = EndpointConfig(url, "gemini-3-flash", native_tools=True, retries=0)
        policy = EndpointPolicy(config, TargetConfig("native"), config.model, EDITION)
        for _ in range(2):
            [(_, reply)] = policy.replies([Request((tiny.tool("ping"),), turns)])
            turns += (reply.as_turn(), Turn("tool", "pong"))
    assert signatures[-1] == ["skip_thought_signature_validator", "c2ln"]


def test_a_silent_endpoint_is_reported_and_waited_for(monkeypatch, caplog):
    monkeypatch.setattr(endpoint, "_SILENT_SECONDS", 0.05)
    [reply], _ = ask(lambda body: time.sleep(0.3), "one")
    assert reply.content == "Fine." and "has sent no reply" in caplog.text
