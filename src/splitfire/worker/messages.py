"""Between WorkerService's messages and the engine's values."""

import secrets

from splitfire.engine.jobs import Failure, Finish, Job, Logprobs, Outputs, PromptScores, Token
from splitfire.engine.sampler import SamplingParams
from splitfire.engine.token_rules import read_token_rules
from splitfire.errors import RequestError
from splitfire.v1 import sampling_pb2, worker_pb2

_FINISH_REASONS = {Finish.STOP: sampling_pb2.FINISH_REASON_STOP, Finish.LENGTH: sampling_pb2.FINISH_REASON_LENGTH}


class Declined(RequestError):
    """The job is not at fault, and may be offered again."""


def read_job(message: worker_pb2.Job) -> Job:
    sampling = message.sampling
    scores_prompt = message.score_from and sampling.HasField("prompt_logprobs")
    params = SamplingParams(
        temperature=sampling.temperature if sampling.HasField("temperature") else 1.0,
        top_p=sampling.top_p if sampling.HasField("top_p") else 1.0,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty if sampling.HasField("repetition_penalty") else 1.0,
        logit_bias=dict(sampling.logit_bias),
        seed=sampling.seed if sampling.HasField("seed") else secrets.randbits(63),
        logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
        rules=read_token_rules(sampling),
        prompt_logprobs=sampling.prompt_logprobs if scores_prompt else None,
        allowed_token_mask=sampling.token_rules.allowed_token_mask,
    )
    return Job(
        id=message.id,
        token_ids=list(message.token_ids),
        prompt_tokens=message.prompt_tokens,
        sampling=params,
        max_tokens=sampling.max_tokens if sampling.HasField("max_tokens") else None,
        stop_token_ids=frozenset(sampling.stop_token_ids),
        cache_namespace=message.cache_namespace,
        stored_tokens=message.stored_tokens,
        request_id=message.request_id,
        quarantined=message.alone,
        traceparent=message.traceparent,
        grammar=message.grammar,
        score_from=message.score_from,
        snapshot_positions=tuple(message.snapshot_positions),
    )


def write_outputs(outputs: Outputs, response: worker_pb2.RunResponse) -> None:
    """Adds a step's outputs to a message."""
    add = response.updates.add
    if response.updates:  # of an earlier step, which these tokens must follow
        for job_id, token_id in zip(outputs.job_ids, outputs.token_ids, strict=True):
            add(id=job_id, token_ids=(token_id,))
    else:
        response.job_ids.extend(outputs.job_ids)
        response.token_ids.extend(outputs.token_ids)
    open_job_id = None  # a job's consecutive tokens share a message
    for update in outputs.updates:
        if not (isinstance(update, Token) and update.job_id == open_job_id):
            message = add(id=update.job_id)
        open_job_id = update.job_id if isinstance(update, Token) and not update.finish else None
        if isinstance(update, Token):
            _write_token(update, message)
        elif isinstance(update, PromptScores):
            message.prompt_scores.extend(map(_scores, update.logprobs))
            if update.finish:
                message.finish_reason = _FINISH_REASONS[update.finish]
        elif isinstance(update, Failure):
            message.error.code = update.error.code
            message.error.message = str(update.error)
            message.error.declined = isinstance(update.error, Declined)
        else:
            message.handover.SetInParent()
            message.handover.stored_tokens = update.stored_tokens


def _scores(logprobs: Logprobs) -> worker_pb2.TokenScores:
    return worker_pb2.TokenScores(
        logprob=logprobs.logprob, top_token_ids=logprobs.top_token_ids, top_logprobs=logprobs.top_logprobs
    )


def _write_token(token: Token, message: worker_pb2.JobUpdate) -> None:
    message.token_ids.append(token.token_id)
    if token.logprobs:
        message.scores.append(_scores(token.logprobs))
    if token.cached_tokens is not None:
        message.cached_tokens = token.cached_tokens
    if token.finish:
        message.finish_reason = _FINISH_REASONS[token.finish]
