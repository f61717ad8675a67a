"""Renders a request's outputs as GatewayService's response messages, streamed or whole."""

from collections.abc import AsyncGenerator, Sequence

from splitfire.chat.tools.calls import ToolCallDelta
from splitfire.services.gateway.output import CompletionOutput
from splitfire.services.gateway.request import Request
from splitfire.v1 import gateway_pb2 as api
from splitfire.v1.worker_pb2 import TokenScores

_CALL_STATUSES = {
    "open": api.TOOL_CALL_STATUS_OPEN,
    "complete": api.TOOL_CALL_STATUS_COMPLETE,
    "abandoned": api.TOOL_CALL_STATUS_ABANDONED,
}


async def stream_responses(asked: api.GenerateRequest, request: Request) -> AsyncGenerator[api.GenerateResponse, None]:
    """Yields a message for each of a running request's outputs."""
    renderer, continuous_usage, is_first = _Renderer(asked, request), asked.continuous_usage, True
    prompt_tokens, sent_tokens = request.usage().prompt_tokens, 0
    async for outputs in request:
        last = outputs[-1] if request.finished else None
        for output in outputs:
            response = api.GenerateResponse(index=output.choice, text=output.text)
            renderer.add(output, response)
            if output.reasoning and renderer.includes_reasoning:
                response.reasoning = output.reasoning
            if output.tool_call_deltas:
                response.tool_call_deltas.extend(map(_call_delta, output.tool_call_deltas))
            if is_first:
                is_first = False
                _describe(request, response)
            if output is last:
                response.usage.CopyFrom(_usage(request))
                response.system_fingerprint = request.fingerprint
            elif continuous_usage:
                sent_tokens += output.token_id is not None
                response.usage.prompt_tokens, response.usage.completion_tokens = prompt_tokens, sent_tokens
            yield response


async def whole_response(asked: api.GenerateRequest, request: Request) -> api.CompleteResponse:
    """Waits for a running request to end, and returns all of its outputs in one message."""
    renderer, response = _Renderer(asked, request), api.CompleteResponse()
    completions = [response.completions.add(index=index) for index in range(len(request.completions))]
    texts, thoughts = [bytearray() for _ in completions], [bytearray() for _ in completions]
    async for outputs in request:
        for output in outputs:
            renderer.add(output, completion := completions[index := output.choice])
            texts[index] += output.text.encode()
            if renderer.includes_reasoning:
                thoughts[index] += output.reasoning.encode()
            if output.finish_reason:
                completion.text, completion.reasoning = texts[index].decode(), thoughts[index].decode()
                texts[index], thoughts[index] = bytearray(), bytearray()
    _describe(request, response)
    response.usage.CopyFrom(_usage(request))
    return response


class _Renderer:
    """Writes the fields that a streamed piece and a whole completion fill in the same way."""

    def __init__(self, asked: api.GenerateRequest, request: Request) -> None:
        sampling = asked.sampling
        self.includes_reasoning = asked.include_reasoning or not asked.HasField("include_reasoning")
        self._pieces = request.model.tokenizer.pieces
        self._stop_token_ids = frozenset(sampling.stop_token_ids)
        # With echo, the worker was asked for the larger of the two counts.
        self._prompt_top = sampling.prompt_logprobs if sampling.HasField("prompt_logprobs") else sampling.logprobs
        self._unsent_prompts: dict[int, Sequence[int]] = {}  # by completion
        if asked.return_prompt_token_ids:
            prompts, count = request.prompt_token_ids, len(request.completions)
            self._unsent_prompts = {index: prompts[index * len(prompts) // count] for index in range(count)}

    def add(self, output: CompletionOutput, message: api.GenerateResponse | api.Completion) -> None:
        if self._unsent_prompts:
            message.prompt_token_ids.extend(self._unsent_prompts.pop(output.choice, ()))
        for token in output.echoed:
            if token.scores is not None:
                entry = message.prompt_logprobs.add(text_offset=token.text_offset)
                self._write_logprobs(entry, token.token_id, token.scores, self._prompt_top)
        if (token_id := output.token_id) is not None:
            message.token_ids.append(token_id)
            if output.scores is not None:
                self._write_logprobs(message.logprobs.add(text_offset=output.text_offset), token_id, output.scores)
        for call in output.tool_calls:
            message.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments)
        if reason := output.finish_reason:
            message.finish_reason, message.stop_string = reason, output.stop_string
            message.context_full = output.context_full
            if (stop_token_id := output.stop_token_among(self._stop_token_ids)) is not None:
                message.stop_token_id = stop_token_id

    def _write_logprobs(self, entry: api.Logprobs, token_id: int, scores: TokenScores, top: int | None = None) -> None:
        pieces, chosen = self._pieces, entry.chosen
        chosen.token_id, chosen.token_bytes, chosen.logprob = token_id, pieces[token_id], scores.logprob
        for top_id, logprob in zip(scores.top_token_ids[:top], scores.top_logprobs[:top], strict=True):
            entry.top.add(token_id=top_id, token_bytes=pieces[top_id], logprob=logprob)


def _describe(request: Request, response: api.GenerateResponse | api.CompleteResponse) -> None:
    response.model = request.adapter.name if request.adapter else request.model.name
    response.system_fingerprint = request.fingerprint
    response.unenforced_keywords.extend(request.unenforced)


def _usage(request: Request) -> api.Usage:
    return api.Usage(**vars(request.usage()))


def _call_delta(delta: ToolCallDelta) -> api.ToolCallDelta:
    message = api.ToolCallDelta(index=delta.index, arguments=delta.arguments, status=_CALL_STATUSES[delta.status])
    if delta.first:
        message.id, message.name = delta.id, delta.name
    return message
