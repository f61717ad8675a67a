"""A request's state machine, the path of its outputs, and what it keeps through a failover."""

import asyncio
from contextlib import ExitStack

import pytest

from splitfire.errors import Code, RequestError
from splitfire.services.gateway import request as request_module
from splitfire.services.gateway.params import RequestParams, Text
from splitfire.services.gateway.request_state import RequestStatus
from splitfire.services.gateway.worker_job import CompletionStatus
from splitfire.v1.sampling_pb2 import Sampling
from support.fake_worker import FakeWorker
from support.scripted import HI, gateway_in_process
from support.stack import MODEL, wait_for


class Sink:
    def __init__(self):
        self.texts, self.quick_tokens = [], 0

    def write(self, outputs):
        self.texts += [output.text for output in outputs]

    def text_writer(self, choice):
        return self

    def write_text(self, text):
        self.texts.append(text)
        self.quick_tokens += 1


def params(max_tokens, **sampling):
    return RequestParams("id", None, [Text("a")], Sampling(max_tokens=max_tokens, **sampling))


async def until(condition):
    return await asyncio.to_thread(wait_for, condition)


def test_a_request_runs_pauses_and_finishes_or_stalls(encode, monkeypatch):
    text = " Grüße, 世界 🦜 and more"
    tokens = encode(text)

    async def scenario():
        async with gateway_in_process(worker) as gateway:
            for sampling, is_plain in (({}, True), ({"stop": ["never"]}, False), ({"logprobs": 0}, False)):
                worker.script, sink = [], Sink()
                async with gateway.generate(params(len(tokens), **sampling)) as request:
                    [completion], running = request.completions, asyncio.create_task(request.run(sink))
                    assert (request.status, completion.status) == (RequestStatus.RUNNING, CompletionStatus.SUBMITTED)
                    worker.script = tokens[:4]
                    await until(lambda sink=sink: len(sink.texts) == 4)  # no token waits for a later one
                    request.set_paused(True)
                    await until(lambda: worker.paused)
                    assert (request.status, completion.status) == (RequestStatus.PAUSED, CompletionStatus.RUNNING)
                    worker.script = tokens
                    request.set_paused(False)
                    await running
                    assert (request.status, completion.status) == (RequestStatus.FINISHED, CompletionStatus.FINISHED)
                    assert "".join(sink.texts) == text and len(sink.texts) == request.usage().completion_tokens
                    assert sink.quick_tokens == (len(tokens) - 2) * is_plain  # all but the first and the last

            monkeypatch.setattr(request_module, "STALL_S", 0.06)
            async with gateway.generate(params(100)) as request:
                request.set_paused(True)
                with pytest.raises(RequestError, match="read nothing") as stall:
                    await request.run(Sink())
                assert (stall.value.code, request.status) == (Code.RESOURCE_EXHAUSTED, RequestStatus.ABORTED)
                assert gateway.requests == 0

    with FakeWorker() as worker:
        asyncio.run(scenario())


@pytest.mark.parametrize("fields", [{}, {"n": 3}, {"stop": "世界 🦜"}, {"stream_options": {"include_usage": True}}])
def test_a_gateway_that_is_behind_sends_the_same_events(worker, client, encode, fields):
    worker.script = encode(' Some words first, "quoted" 100%b \\ and\nthen Grüße, 世界 🦜 and more')

    def events(steps_a_message):
        worker.steps_a_message = steps_a_message
        chunks = client.completions.create(
            model=MODEL, prompt="a", max_tokens=len(worker.script), stream=True, **fields
        )
        choices = [(each.index, each.text, each.finish_reason) for chunk in chunks for each in chunk.choices]
        return sorted(choices, key=lambda choice: choice[0])

    behind, on_time = events(5), events(1)
    assert behind == on_time and '"quoted" 100%b \\ and\nthen Grüße, ' in "".join(text for _, text, _ in behind)


def test_the_fingerprint_follows_the_workers_and_a_failover_prefers_the_same_kind():
    async def lose(worker, pool):
        await asyncio.to_thread(worker.stop)
        await until(lambda: worker.description.instance_id not in pool.living_workers())

    async def scenario():
        async with gateway_in_process(first, decode=tuple(each.address for each in workers)) as gateway:
            [model] = gateway.models
            await until(lambda: len(model.workers.living_workers()) == 3)
            assert model.fingerprint() != model.fingerprint()
            async with gateway.generate(params(5)):
                await until(lambda: first.running)
                await lose(first, model.workers)
                await until(lambda: same.running)
            assert not other.submitted and model.metrics.lost_workers == {"prefill": 0, "decode": 1}
            await lose(same, model.workers)
            fingerprint = model.fingerprint()
            async with gateway.generate(params(5)) as request:
                assert request.fingerprint == fingerprint

        async def after_restart(**settings):
            async with gateway_in_process(other, **settings) as gateway:
                return gateway.models[0].fingerprint()

        assert await after_restart() == fingerprint
        assert await after_restart(chat_template="{{ messages[0].content }}") != fingerprint
        assert await after_restart(template_defaults={"enable_thinking": False}) != fingerprint
        assert await after_restart(tool_call_parser="mistral") != fingerprint
        other.description.kernels = "native-neon"
        assert await after_restart() != fingerprint

    with ExitStack() as held:
        first, other, same = workers = [held.enter_context(FakeWorker()) for _ in range(3)]
        for worker, kernels in zip(workers, ("native-avx2", "native-amx", "native-avx2"), strict=True):
            worker.description.kernels = kernels
        asyncio.run(scenario())


def test_a_completion_that_moves_to_another_kind_of_worker_has_the_fingerprint_of_neither():
    async def scenario():
        async with gateway_in_process(first) as gateway, gateway.generate(params(4)) as request:
            before = request.fingerprint
            await until(lambda: request.completion_tokens == 2)
            await asyncio.to_thread(first.stop)
            second = FakeWorker(port=first.port)
            second.description.kernels, second.script = "native-neon", [5] * 4
            with second:
                await request.run(Sink())
                assert len({before, request.fingerprint, gateway.models[0].fingerprint()}) == 3

    with FakeWorker() as first:
        first.script = [5] * 2
        asyncio.run(scenario())


@pytest.mark.parametrize(("thought", "answer"), [("Let me see</think>", "Yes, it is"), ("Let me see", "")])
def test_reasoning_tokens_are_counted(rig, thought, answer):
    rig.say(thought + answer)
    usage = rig.openai.chat.completions.create(model="m", messages=HI, n=2).usage
    assert usage.completion_tokens_details.reasoning_tokens == 2 * len(rig.tokenizer.encode(thought))
