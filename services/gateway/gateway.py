"""All that the gateway does, whichever front door asks."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import structlog

from splitfire.chat.chat_format import Chat, OutputFormat
from splitfire.config import GatewayConfig
from splitfire.errors import Code, RequestError
from splitfire.kv.keys import digest
from splitfire.services.gateway.admission import Admission
from splitfire.services.gateway.completion import Completion
from splitfire.services.gateway.echo import Echo, check_scores, echo_texts
from splitfire.services.gateway.grammar_checker import GrammarChecker
from splitfire.services.gateway.output import OutputProcessor, Stops
from splitfire.services.gateway.params import Limits, Prompt, RequestParams, Text, Tokens
from splitfire.services.gateway.prompt_tokenizer import MIN_REQUEST_TOKENS, field_of
from splitfire.services.gateway.reply_plan import ReplyPlan
from splitfire.services.gateway.request import Request
from splitfire.services.gateway.response_budget import ResponseBudget, ResponseSize
from splitfire.services.gateway.routing.router import hash_word
from splitfire.services.gateway.served_model import ServedModel
from splitfire.services.gateway.traces import RequestTrace
from splitfire.tokenizer.detokenizer import Detokenizer
from splitfire.v1.sampling_pb2 import Sampling
from splitfire.v1.status_pb2 import ServiceStatus

log = structlog.get_logger()

# So that one request cannot shut out all the others.
MAX_REQUEST_JOBS = 256
# Clients tokenise a text to learn whether it fits, so this may be more than the context.
_MIN_TOKENIZE_TOKENS = 1 << 17
_SHUTTING_DOWN = "the gateway is shutting down"


class Gateway:
    def __init__(self, config: GatewayConfig) -> None:
        model = ServedModel(config)
        self.models = [model]
        self.model_name, self.tokenizer, self.fleet = model.name, model.tokenizer, model.workers
        self._chat_format, self._encoder, self._rules = model.chat_format, model.encoder, model.sampling_rules
        self._admission = Admission(self.fleet, config.max_queued_requests)
        self._grammars = GrammarChecker()
        self._responses = ResponseBudget()
        self._stopped = False

    @property
    def requests(self) -> int:
        return len(self._admission)

    def check_room(self) -> None:
        """Lets a front door turn a request away before it has read it."""
        self._check_not_stopped()
        self._admission.check()

    def check_health(self) -> None:
        if self.fleet.draining:
            raise RequestError(_SHUTTING_DOWN, Code.UNAVAILABLE)
        if not self.fleet.healthy:
            raise RequestError("waiting for workers: /status has their states", Code.UNAVAILABLE)

    @asynccontextmanager
    async def generate(self, request: RequestParams) -> AsyncIterator[Request]:
        """A bad request raises on entry. Leaving cancels whatever still runs."""
        self.find_model(request.model)
        self._check_not_stopped()
        generation = Request(request.id)
        self._admission.hold(generation, replies=1)
        trace = RequestTrace(request, self.model_name)
        with trace.running():
            expiry = self._set_deadline(generation, request.deadline_s)
            try:
                if not self.fleet.can_decode():
                    await self._wait_for_decode(generation, trace)
                await self._start(generation, request, trace)
                generation.watch_reader(partial(self._admission.release, generation))
                yield generation
            finally:
                if expiry:
                    expiry.cancel()
                self._admission.release(generation)
                trace.note_usage(usage := generation.usage())
                generation.close()
                if generation.choices:
                    event = "request finished" if generation.finished else "request cut short"
                    duration_s = round(time.monotonic() - trace.started_s, 3)
                    log.info(event, request_id=request.id, **vars(usage), duration_s=duration_s)

    async def tokenize(self, model: str | None, prompt: Prompt) -> list[int]:
        self.find_model(model)
        limits = self.fleet.limits()
        max_tokens = max(limits.context_tokens, _MIN_TOKENIZE_TOKENS)
        limits = replace(limits, context_tokens=max_tokens, context_source="the limit for this call")
        with self._admission.tokenizing():
            return (await self._encoder.encode([prompt], limits))[0]

    async def detokenize(self, model: str | None, tokens: Tokens) -> str:
        return await self._encoder.decode(await self.tokenize(model, tokens))

    def find_model(self, name: str | None) -> ServedModel:
        """Returns the model with this name or alias. With no name, it returns the first model."""
        for model in self.models:
            if not name or name in model.names:
                return model
        served = ", ".join(repr(each) for model in self.models for each in model.names)
        message = f"the model {(name or '')[:200]!r} does not exist: this server has {served}"
        raise RequestError(message, Code.NOT_FOUND, "model")

    async def reset_prefix_cache(self) -> None:
        await self.fleet.reset_prefix_cache()

    async def statuses(self) -> list[ServiceStatus]:
        """The gateway's own comes first."""
        fleet, admission = self.fleet, self._admission
        others = await fleet.statuses()
        state = "ready" if fleet.healthy else "waiting" if fleet.started else "starting"
        own = ServiceStatus(
            role="gateway",
            state="draining" if fleet.draining else state,
            requests=self.requests,
            queued_requests=admission.queued,
            rejected_requests=admission.rejected,
            **vars(fleet.counters),
        )
        return [own, *others]

    def fail_all(self) -> None:
        """Ends the drain: requests in flight fail, and so do later ones."""
        self._stopped = True
        for generation in self._admission:
            generation.fail(RequestError(_SHUTTING_DOWN, Code.UNAVAILABLE))

    async def close(self) -> None:
        self._encoder.close()
        await self._grammars.close()

    def _check_not_stopped(self) -> None:
        if self._stopped:
            raise RequestError(_SHUTTING_DOWN, Code.UNAVAILABLE)

    def _set_deadline(self, generation: Request, deadline_s: float | None) -> asyncio.TimerHandle | None:
        if deadline_s is None:
            return None
        return asyncio.get_running_loop().call_later(deadline_s - time.monotonic(), self._expire, generation)

    def _expire(self, generation: Request) -> None:
        if self.fleet.can_decode():
            generation.fail(RequestError("the request's deadline has passed", Code.DEADLINE_EXCEEDED))
        else:
            generation.fail(RequestError("no decode worker was ready by the request's deadline", Code.UNAVAILABLE))

    async def _wait_for_decode(self, generation: Request, trace: RequestTrace) -> None:
        """Before the response begins, so that a stream's failure still has its own status."""
        span = trace.span.child("queue")
        try:
            while not self.fleet.can_decode():
                self.fleet.waiting.enter(generation, has_worker=False)
                await generation.wait()
        finally:
            self.fleet.waiting.leave(generation)
            span.end()

    async def _start(self, generation: Request, request: RequestParams, trace: RequestTrace) -> None:
        limits = self.fleet.limits()
        sampling = self._rules.resolve(request, limits.vocab_size)
        if (jobs := len(request.prompts) * sampling.n) > MAX_REQUEST_JOBS:
            message = f"the prompts times n make {jobs} replies, but the limit is {MAX_REQUEST_JOBS}"
            raise RequestError(message, field="n")
        if jobs > 1:
            self._admission.hold(generation, jobs)
        prompts = await self._encode(request, sampling.n, limits)
        self._admission.add_tokens(generation, sum(map(len, prompts)))
        max_tokens = [self._rules.reply_tokens(request, len(prompt_ids), limits) for prompt_ids in prompts]
        echoes = await self._echoes(request, prompts, sampling, limits)
        if request.gathered:
            size = generation.size = ResponseSize(self._responses, sampling, limits.context_tokens, generation.fail)
            echo_bytes = sum(size.echo_bytes(echo.text, len(prompts[at // sampling.n])) for at, echo in echoes.items())
            size.open(jobs, echo_bytes, jobs * sampling.max_tokens, request.max_tokens_field)
        request, form = await self._shape_reply(request, prompts[0])
        await self._rules.add_token_rules(request, sampling, limits.vocab_size, form.reasoning if form else None)
        namespace = digest(request.tenant, (request.cache_salt or "").encode())
        grammar = ""
        if request.constraint:
            grammar = await generation.unless_failed(
                self._grammars.check(request.constraint, namespace, request.tenant)
            )
        if not self.models[0].prefix_caching:  # only this request's own jobs can find its blocks
            namespace = secrets.token_bytes(len(namespace))
        session = hash_word(namespace, request.session.encode()) if request.session else None
        turn_ends: Sequence[int] = ()
        if self.fleet.snapshots and isinstance(chat := request.prompts[0], Chat):
            turn_ends = await self._encoder.turn_ends(chat, prompts[0])
        prefixes = await asyncio.gather(*(self.fleet.look_up(namespace, each, turn_ends) for each in prompts))
        marker_ids = frozenset(form.special_ids.values() if form else ())
        stops = Stops(sampling.stop, self.tokenizer, marker_ids) if sampling.stop else None
        sampling.ClearField("stop")  # workers have no use for them
        skips = request.skip_special_tokens is not False
        for prompt_ids, most_tokens, prefix in zip(prompts, max_tokens, prefixes, strict=True):
            replies, fills = [], most_tokens != self._rules.token_limit(request)
            for choice in range(sampling.n):
                own = self._rules.for_choice(request, sampling, choice, len(prompt_ids), most_tokens)
                plan = ReplyPlan(prompt_ids, own, namespace, prefix, session, request.deadline_s, grammar, fills)
                echo = echoes.get(index := generation.choices + choice)
                detokenizer = Detokenizer(self.tokenizer, skip_special_tokens=skips, kept_ids=marker_ids)
                parser = form.new_parser() if form else None
                text = OutputProcessor(index, detokenizer, stops, parser, len(echo.text) if echo else 0)
                replies.append(Completion(plan, text, echo, self.fleet, generation, trace.new_reply()))
            generation.start(len(prompt_ids), replies)

    async def _echoes(
        self, request: RequestParams, prompts: list[list[int]], sampling: Sampling, limits: Limits
    ) -> dict[int, Echo]:
        """By choice."""
        if not request.echo:
            return {}
        if isinstance(request.prompts[0], Chat):
            raise RequestError("echo is not supported in a chat: send a prompt", field="echo")
        check_scores(sum(map(len, prompts)), sampling, limits)
        texts = await asyncio.to_thread(echo_texts, request.prompts, prompts, self.tokenizer)
        n, scored = sampling.n, sampling.HasField("logprobs")
        return {
            choice: Echo(choice, texts[choice // n], prompts[choice // n], self.tokenizer, scored=scored)
            for choice in range(len(prompts) * n)
        }

    async def _shape_reply(
        self, request: RequestParams, prompt_ids: list[int]
    ) -> tuple[RequestParams, OutputFormat | None]:
        """A chat's constraint must also allow for its tool calls and its reasoning. A request has at most one chat."""
        chat = request.prompts[0]
        form = self._chat_format.output_format(chat, prompt_ids) if isinstance(chat, Chat) else None
        if form and (request.constraint or form.tool_use.needs_grammar()):
            request = replace(request, constraint=await asyncio.to_thread(form.constrain, request.constraint))
        return request, form

    async def _encode(self, request: RequestParams, n: int, limits: Limits) -> list[list[int]]:
        no_reply = request.sampling.HasField("max_tokens") and not request.sampling.max_tokens
        prompts = await self._encoder.encode(request.prompts, limits, spare_tokens=0 if no_reply else 1)
        field = field_of(request.prompts[0])
        # A start token alone is no prompt.
        if not all(prompts) or any(isinstance(prompt, Text) and not prompt.text for prompt in request.prompts):
            raise RequestError(f"{field} must not be empty", field=field)
        tokens, limit = n * sum(map(len, prompts)), max(MIN_REQUEST_TOKENS, limits.context_tokens)
        if tokens > limit:
            raise RequestError(f"{field} times n makes {tokens} tokens, but the limit is {limit}", field=field)
        return prompts
