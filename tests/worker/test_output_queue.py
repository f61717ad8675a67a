import asyncio
import random
from collections import defaultdict

import pytest

from splitfire.engine.jobs import Outputs, Token
from splitfire.worker.output_queue import MAX_UPDATES, OutputQueue


@pytest.mark.parametrize(("plain", "most"), [(False, MAX_UPDATES), (True, 16 * MAX_UPDATES)])
def test_a_gateway_is_dropped_only_once_its_unsent_outputs_pass_the_bound(plain, most):
    ids, dropped = list(range(1024)), []
    step = Outputs([], ids, ids) if plain else Outputs([Token(job, 0, None, None, None) for job in ids])
    queue = OutputQueue(lambda: dropped.append(True))
    for _ in range(most // len(ids)):
        queue.put(step)
    assert not dropped
    queue.put(step)
    assert dropped


@pytest.mark.parametrize("seed", range(10))
def test_steps_that_share_a_message_keep_each_jobs_tokens_in_order(seed):
    chance, jobs, steps = random.Random(seed), 20, 30

    async def messages():
        queue = OutputQueue(pytest.fail)
        for step in range(steps):
            plain = [job for job in range(jobs) if chance.random() < 0.98]
            updates = [Token(job, step, None, None, None) for job in range(jobs) if job not in plain]
            queue.put(Outputs(updates, plain, [step] * len(plain)))
        queue.close()
        return [message async for message in queue.messages()]

    [message], received = asyncio.run(messages()), defaultdict(list)
    for job, token_id in zip(message.job_ids, message.token_ids, strict=True):
        received[job].append(token_id)
    for update in message.updates:
        received[update.id] += update.token_ids
    assert message.job_ids and received == {job: list(range(steps)) for job in range(jobs)}
    assert len(message.updates) == len({update.id for update in message.updates})
