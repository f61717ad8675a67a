"""Worker processes and a store, over real gRPC."""

import signal
from contextlib import contextmanager
from itertools import count
from subprocess import PIPE

import grpc
import pytest

from splitfire.engine.sampler import SamplingParams
from splitfire.errors import Code
from splitfire.kv.client.store_client import BlockSlice, StoreClient
from splitfire.kv.keys import chain_start, full_block_keys
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Sampling
from splitfire.v1.worker_pb2 import DescribeRequest, Job
from support.engine_rig import prompt
from support.fake_runner import expected_reply
from support.stack import wait_for
from support.store import running_store
from support.worker_process import fake_worker

SETTINGS = {"seed": 5, "temperature": 0.7, "presence_penalty": 0.5, "repetition_penalty": 1.2, "logit_bias": {4: 1.0}}
_seeds = count()


def new_job(length, job_id=1, max_tokens=40, before=(), **sampling):
    """Its prompt is new to every cache."""
    token_ids = [*before, *prompt(length, next(_seeds))]
    sampling = Sampling(max_tokens=max_tokens, **SETTINGS, **sampling)
    return Job(id=job_id, token_ids=token_ids, prompt_tokens=len(token_ids), sampling=sampling)


def right_reply(job):
    return expected_reply(job.token_ids, job.prompt_tokens, SamplingParams(**SETTINGS), job.sampling.max_tokens)


def run_prefill(prefill, job):
    """The job as it should go to decode."""
    stream = prefill.stream(job)
    handover = stream.last(job.id)
    assert handover.HasField("handover") and [len(update.token_ids) for update in stream.updates[job.id]] == [1, 0]
    moved = Job(stored_tokens=handover.handover.stored_tokens)
    moved.MergeFrom(job)
    moved.token_ids.extend(stream.tokens(job.id))
    return moved


def run_decode(decode, job):
    """The whole reply, how many prompt tokens were computed, and how many tokens were received."""
    before, stream = decode.status(), decode.stream(job)
    assert stream.last(job.id).finish_reason == FINISH_REASON_LENGTH
    after = decode.status()
    return (
        job.token_ids[job.prompt_tokens :] + stream.tokens(job.id),
        after.prompt_tokens_computed - before.prompt_tokens_computed,
        after.kv_tokens_received - before.kv_tokens_received,
    )


@contextmanager
def services(transport="auto", **decode_settings):
    with (
        running_store() as store,
        fake_worker("prefill", store, transport) as prefill,
        fake_worker("decode", store, transport, **decode_settings) as decode,
    ):
        yield store, prefill, decode


@contextmanager
def frozen(store):
    store.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        store.process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="module", params=["shm", "grpc"])
def trio(request):
    with services(request.param) as (store, prefill, decode):
        assert prefill.status().transport == decode.status().transport == request.param
        yield store, prefill, decode


@pytest.fixture(scope="module")
def lone():
    with fake_worker("decode", num_pages=2048, max_model_len=60_000) as decode:
        yield decode


@pytest.mark.parametrize("length", [1, 31, 32, 33, 63, 1200])
def test_decode_computes_nothing_of_a_prompt_that_is_handed_over(trio, length):
    _, prefill, decode = trio
    job, sent_before = new_job(length), prefill.status().kv_tokens_sent
    moved = run_prefill(prefill, job)
    assert moved.stored_tokens == prefill.status().kv_tokens_sent - sent_before == length
    assert run_decode(decode, moved) == (right_reply(job), 0, length)
    prefill.wait_until_empty()
    decode.wait_until_empty()


def test_the_next_turn_finds_the_reply_in_the_store(trio):
    _, prefill, decode = trio
    first = new_job(50, max_tokens=100)
    reply, _, _ = run_decode(decode, first)
    decode.wait_until_empty()
    second = new_job(10, before=[*first.token_ids, *reply], max_tokens=1)
    second.stored_tokens = 128
    stream = prefill.stream(second)
    last = stream.last(1)
    assert (last.cached_tokens, last.finish_reason, last.HasField("handover")) == (128, FINISH_REASON_LENGTH, False)
    assert stream.tokens(1) == right_reply(second)


def test_decode_computes_what_prefill_never_sent(trio):
    _, prefill, decode = trio
    sent = new_job(70)
    run_prefill(prefill, sent)
    job = new_job(100, before=sent.token_ids)
    job.stored_tokens = 170
    assert run_decode(decode, job) == (right_reply(job), 106, 64)


def test_a_damaged_block_is_computed_and_replaced(trio):
    store, prefill, decode = trio
    job = new_job(100)
    keys = full_block_keys(chain_start(decode.stub.Describe(DescribeRequest()).cache_root, b""), job.token_ids)
    size = 3 * (32 * 8 + 8)
    client = StoreClient(store.address, "grpc")
    assert client.write([BlockSlice(keys[1], size, ((0, size),))], lambda _: memoryview(bytes(size))).placed
    client.close()
    moved = run_prefill(prefill, job)
    assert run_decode(decode, moved) == (right_reply(job), 36, 68)
    decode.wait_until_empty()
    with fake_worker("decode", store) as fresh:
        assert run_decode(fresh, moved) == (right_reply(job), 0, 100)


def test_a_worker_with_other_weights_shares_no_block():
    with services(weights_digest="other") as (_, prefill, decode):
        job = new_job(100)
        assert run_decode(decode, run_prefill(prefill, job)) == (right_reply(job), 100, 0)


def test_hanging_up_in_mid_transfer_frees_every_block_and_lease(trio):
    store, prefill, decode = trio
    moved = run_prefill(prefill, new_job(300))
    with frozen(store):
        writing, reading = prefill.stream(new_job(300)), decode.stream(moved)
        writing.receive()
        wait_for(lambda: decode.status().blocks_in_use)
        writing.call.cancel()
        reading.send(cancel=[1])
        wait_for(lambda: prefill.status().requests == decode.status().requests == 0)
    prefill.wait_until_empty()
    decode.wait_until_empty()
    wait_for(lambda: store.status().blocks_in_use == store.status().requests == 0)
    assert run_decode(decode, moved)[1] == 0


def test_a_store_that_hangs_or_dies_costs_only_recomputing():
    with services(num_pages=5) as (store, prefill, decode):
        job, other = new_job(100), new_job(100)
        moved = run_prefill(prefill, job)
        with frozen(store):
            unsent = prefill.stream(other)
            assert run_decode(decode, moved) == (right_reply(job), 100, 0)
            assert unsent.last(1).HasField("handover") and unsent.last(1).handover.stored_tokens == 0
            prefill.wait_until_empty()
            decode.wait_until_empty()
        store.kill()
        job = new_job(100)
        assert run_decode(decode, run_prefill(prefill, job)) == (right_reply(job), 100, 0)
        with fake_worker("decode", store) as late:
            assert run_decode(late, job) == (right_reply(job), 100, 0)


def test_a_batch_has_one_response_a_step_and_a_bad_job_hurts_only_itself(lone):
    jobs = [new_job(10, job_id, logprobs=job_id) for job_id in range(3)]
    stream = lone.stream(*jobs, new_job(10, 3, top_p=0), new_job(10, 4, max_tokens=0))
    assert [stream.last(job_id).error.code for job_id in range(5)] == [0, 0, 0, *[Code.INVALID_ARGUMENT] * 2]
    assert stream.responses == 40 + 2
    assert [stream.tokens(job.id) for job in jobs] == [right_reply(job) for job in jobs]
    assert [update.HasField("cached_tokens") for update in stream.updates[0]] == [True] + [False] * 39
    assert [stream.last(job.id).scores[0].top_logprobs for job in jobs] == [[], [0], [0, -1]]
    assert stream.last(0).scores[0].logprob == -2 * stream.tokens(0)[-1]


def test_unset_sampling_fields_take_their_defaults(lone):
    unseeded = [Job(id=n, token_ids=[1], prompt_tokens=1, sampling=Sampling(max_tokens=8)) for n in (1, 2)]
    stop = expected_reply([1], 1, SamplingParams(), 3)
    seeded = Job(id=3, token_ids=[1], prompt_tokens=1, sampling=Sampling(seed=0, stop_token_ids=stop[-1:]))
    stream = lone.stream(*unseeded, seeded)
    assert [stream.last(n).finish_reason for n in (1, 2, 3)] == [*[FINISH_REASON_LENGTH] * 2, FINISH_REASON_STOP]
    assert stream.tokens(1) != stream.tokens(2) and stream.tokens(3) == stop and not stream.last(3).scores


def test_a_paused_job_holds_up_no_other(lone):
    paused, other = new_job(10, 1), new_job(10, 2)
    stream = lone.stream()
    stream.send(submit=[paused, other], pause=[1])
    stream.last(2)
    assert stream.tokens(1) == []
    stream.send(resume=[1], cancel=[99])
    stream.last(1)
    assert stream.tokens(1) == right_reply(paused)


@pytest.mark.parametrize("end", [lambda stream: stream.call.cancel(), lambda stream: stream.close()])
def test_the_end_of_a_stream_frees_its_jobs_and_no_others(lone, end):
    kept, job = lone.stream(), new_job(10)
    kept.send(submit=[job], pause=[1])
    before = lone.status().tokens_generated
    lost = lone.stream(new_job(10, 1, max_tokens=50_000), new_job(10, 2))
    lost.send(pause=[2])
    lost.receive()
    end(lost)
    wait_for(lambda: lone.status().blocks_in_use == 0)
    assert lone.status().tokens_generated - before < 50_000
    kept.send(resume=[1])
    kept.last(1)
    assert kept.tokens(1) == right_reply(job)
    lone.wait_until_empty()


def test_describe_and_status(lone):
    described, status = lone.stub.Describe(DescribeRequest()), lone.status()
    assert (described.role, described.kv_capacity_tokens, described.max_model_len) == ("decode", 2048 * 32, 60_000)
    assert (status.pid, status.kernels, status.weight_bytes, status.transport) == (lone.process.pid, "fake", 1234, "")


def test_a_loading_worker_answers_and_stops_when_told():
    with fake_worker("decode", fault="endless load") as worker:
        assert worker.status().state == "starting"
        for call in (lambda: worker.stub.Describe(DescribeRequest()), lambda: worker.stream().receive()):
            with pytest.raises(grpc.RpcError, match="still loading") as caught:
                call()
            assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        worker.process.terminate()
        assert worker.process.wait(30) == 0


def test_a_second_signal_cuts_a_drain_short():
    with (
        running_store() as store,
        fake_worker("decode", store, stderr=PIPE, num_pages=2048, max_model_len=60_000) as worker,
    ):
        stream = worker.stream()
        stream.send(submit=[new_job(10, 1), new_job(10, 2, max_tokens=50_000)], pause=[1])
        stream.receive()
        worker.process.terminate()
        wait_for(lambda: worker.status().state == "draining")
        worker.process.terminate()
        assert b"Traceback" not in worker.process.communicate(timeout=30)[1]
        assert worker.process.returncode == 0


@pytest.mark.parametrize(("fault", "cause"), [("load", b"CheckpointError: model."), ("step", b"ZeroDivisionError")])
def test_a_failure_to_load_or_to_step_ends_the_process(fault, cause):
    with fake_worker("decode", fault=fault, stderr=PIPE) as worker:
        if fault == "step":
            with pytest.raises(grpc.RpcError):
                worker.stream(new_job(10)).receive()
        assert cause in worker.process.communicate(timeout=30)[1]
        assert worker.process.returncode == 1
