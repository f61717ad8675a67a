"""Responses that later requests refer to."""

import asyncio

import openai
import pytest

from splitfire.errors import RequestError
from splitfire.services.gateway.api.responses.store import ResponseStore, StoredResponse
from support.fake_worker import END_TOKEN, FakeWorker, gateway_for
from support.scripted import HI
from support.stack import MODEL, wait_for

TOOLS = [{"type": "function", "name": "f"}]
CALL = 'Hm.</think>Wait.[TOOL_CALLS]f[ARGS]{"a": 1}'


@pytest.mark.parametrize("stream", [False, True])
def test_an_id_or_references_give_the_prompt_of_the_whole_history(rig, stream):
    def create(**fields):
        reply = rig.openai.responses.create(model="m", tools=TOOLS, stream=stream, **fields)
        return list(reply)[-1].response if stream else reply

    rig.say(CALL)
    first = create(input="Hi", instructions="Only this once")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "rain"}
    rig.say("</think>Wet.")
    create(input=[*HI, *first.output, result], store=False)
    whole = rig.prompt()
    assert whole == '(f)user:/Hi|assistant:Hm./Wait.[TOOL_CALLS]f[ARGS]{"a": 1}|tool:/rain|<think>'
    thought, text, call = (item.id for item in first.output)
    references = [{"type": "item_reference", "id": thought}, {"id": text}, {"type": None, "id": call}]
    for fields in ({"input": [result], "previous_response_id": first.id}, {"input": [*HI, *references, result]}):
        second = create(**fields)
        assert rig.prompt() == whole and second.store
        third = create(input="And?", previous_response_id=second.id)
        assert rig.prompt() == whole.replace("<think>", "assistant:/Wet.|user:/And?|<think>")
        assert third.previous_response_id == second.id
    counted = rig.openai.responses.input_tokens.count(input="And?", tools=TOOLS, previous_response_id=second.id)
    assert counted.input_tokens == third.usage.input_tokens


def test_what_is_not_kept_is_a_404(rig):
    rig.say("</think>Hello.")
    responses = rig.openai.responses
    unstored = responses.create(model="m", input="Hi", store=False)
    first = responses.create(model="m", input="Hi", extra_headers={"x-request-id": "same"})
    second = responses.create(
        model="m", input="Hi", previous_response_id=first.id, extra_headers={"x-request-id": "same"}
    )
    assert not unstored.store and first.id != second.id and responses.retrieve(first.id) == first
    responses.delete(first.id)
    for fields, param, code in (
        ({"previous_response_id": unstored.id}, "previous_response_id", "previous_response_not_found"),
        ({"previous_response_id": second.id}, "previous_response_id", "previous_response_not_found"),
        ({"input": [*HI, {"id": first.output[0].id}]}, "input[1].id", "item_not_found"),
    ):
        with pytest.raises(openai.NotFoundError) as failure:
            responses.create(model="m", **{"input": "Hi"} | fields)
        assert (failure.value.param, failure.value.code) == (param, code)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)


def test_a_response_can_be_retrieved_whatever_the_requests_id_but_not_as_a_stream(rig):
    rig.say("</think>Hello.")
    response = rig.openai.responses.create(model="m", input="Hi", extra_headers={"x-request-id": "a/b+c="})
    assert rig.openai.responses.retrieve(response.id, stream=False) == response
    with pytest.raises(openai.BadRequestError) as failure:
        rig.openai.responses.retrieve(response.id, stream=True)
    assert failure.value.param == "stream"


def test_references_cannot_make_a_request_larger_than_a_body_may_be(rig):
    rig.say("</think>" + "-" * 4000)
    item_id = rig.openai.responses.create(model="m", input="Hi").output[0].id
    status, answer = rig.post("/v1/responses", {"input": [{"id": item_id}] * 9000})
    assert status == 413 and answer["error"]["param"] == "input"


def test_a_tenant_sees_only_its_own_and_a_flag_keeps_nothing():
    with FakeWorker() as worker:
        worker.script = [500, END_TOKEN]
        with gateway_for(worker, flags=("--api-key", "a", "--api-key", "b")) as gateway:
            one, other = (openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key).responses for key in "ab")
            own = one.create(model=MODEL, input="Hi")
            for attempt in (
                lambda: other.retrieve(own.id),
                lambda: other.delete(own.id),
                lambda: other.create(model=MODEL, input="Hi", previous_response_id=own.id),
                lambda: other.create(model=MODEL, input=[{"id": own.output[0].id}]),
            ):
                with pytest.raises(openai.NotFoundError):
                    attempt()
            assert one.retrieve(own.id) == own
        with gateway_for(worker, flags=("--responses-store-memory", "0")) as gateway:
            responses = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="a").responses
            unstored = responses.create(model=MODEL, input="Hi")
            assert not unstored.store
            with pytest.raises(openai.NotFoundError, match="--responses-store-memory is 0"):
                responses.retrieve(unstored.id)


def stored(name, previous=None, size_bytes=10_000):
    return StoredResponse(name, previous, b" " * size_bytes, {f"item-{name}": b"{}"}, b"{}")


def kept(store, tenant, names):
    found = []
    for name in names:
        try:
            found.append(store.conversation(tenant, name)[-1].id)
        except RequestError:
            with pytest.raises(RequestError):
                store.item(tenant, f"item-{name}", "input")
    return "".join(found)


def test_a_full_store_takes_from_its_largest_tenant_and_from_the_ends_of_conversations():
    async def scenario():
        store = ResponseStore(4 * stored("a").size_bytes)
        store.put(b"light", stored("z"))
        for name, previous in (("a", None), ("b", None), ("c", "a"), ("d", None), ("e", None)):
            assert store.put(b"heavy", stored(name, previous)) and store.size_bytes <= store.limit_bytes
        assert (kept(store, b"light", "z"), kept(store, b"heavy", "abcde")) == ("z", "ade")
        assert not store.put(b"heavy", stored("f", size_bytes=store.limit_bytes))
        assert kept(store, b"heavy", "adef") == "ade"

    asyncio.run(scenario())


def test_an_idle_store_forgets(monkeypatch):
    async def scenario():
        store = ResponseStore(1 << 20)
        for name in "ab":
            store.put(b"", stored(name))
            assert store.size_bytes
            await asyncio.to_thread(wait_for, lambda: not store.size_bytes)
        assert kept(store, b"", "ab") == ""

    monkeypatch.setattr("splitfire.services.gateway.api.responses.store.EXPIRY_S", 0.02)
    asyncio.run(scenario())
