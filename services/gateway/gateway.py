"""All that the gateway does, whichever front door asks."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import structlog

from splitfire.config import GatewayConfig
from splitfire.errors import Code, RequestError
from splitfire.services.gateway.fleet import Fleet
from splitfire.services.gateway.generation import Generation
from splitfire.services.gateway.prompts import PromptEncoder, field_of
from splitfire.services.gateway.reply import Reply, ReplyPlan
from splitfire.services.gateway.request import Limits, Prompt, Request, Text, Tokens
from splitfire.services.gateway.sampling import SamplingRules, for_choice, reply_tokens
from splitfire.spec.families import read_spec
from splitfire.spec.keys import digest
from splitfire.spec.source import resolve_model
from splitfire.text.chat_template import load_chat_template
from splitfire.text.detokenizer import Detokenizer
from splitfire.text.generation_config import read_generation_config
from splitfire.text.tokenizer import Tokenizer
from splitfire.v1.sampling_pb2 import Sampling
from splitfire.v1.status_pb2 import ServiceStatus

log = structlog.get_logger()

# Replies in flight. Beyond this, a request is turned away at once.
MAX_JOBS = 1024
# So that one request cannot shut out all the others.
MAX_REQUEST_JOBS = 256
# Clients tokenise a text to learn whether it fits, so this may be more than the context.
_MIN_TOKENIZE_TOKENS = 1 << 17
# One request's prompts, counted once for each reply, may add up to this or to the context, whichever is more.
_MIN_REQUEST_TOKENS = 1 << 22


class Gateway:
    def __init__(self, config: GatewayConfig) -> None:
        self.model_name = config.served_model_name or config.model
        folder = resolve_model(config.model, config.revision, weights=False)
        self.fleet = Fleet(config, read_spec(folder).digest())
        self.tokenizer = Tokenizer(folder)
        template = load_chat_template(folder, self.tokenizer.named_tokens, config.chat_template)
        self._encoder = PromptEncoder(self.tokenizer, template)
        self._rules = SamplingRules(read_generation_config(folder, self.tokenizer.eos_id))
        self._jobs = 0
        self._generations: dict[Generation, int] = {}  # and the jobs of each

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Generation]:
        """A bad request raises on entry. Leaving cancels whatever still runs."""
        self.check_model(request.model)
        limits = self.fleet.limits()
        sampling = self._rules.resolve(request.sampling, limits.vocab_size)
        jobs = len(request.prompts) * sampling.n
        self._admit(jobs)
        generation = Generation(request.id)
        self._generations[generation] = jobs
        started_s = time.monotonic()
        try:
            await self._start(generation, request, sampling, limits)
            generation.watch_reader(partial(self._release, generation))
            yield generation
        finally:
            self._release(generation)
            usage = generation.usage()
            generation.close()
            if generation.choices:
                event = "request finished" if generation.finished else "request cut short"
                log.info(event, request_id=request.id, **vars(usage), duration_s=round(time.monotonic() - started_s, 3))

    async def tokenize(self, model: str | None, prompt: Prompt) -> list[int]:
        self.check_model(model)
        limits = self.fleet.limits()
        max_tokens = max(limits.context_tokens, _MIN_TOKENIZE_TOKENS)
        limits = replace(limits, context_tokens=max_tokens, context_source="the limit for this call")
        return (await self._encoder.encode([prompt], limits))[0]

    async def detokenize(self, model: str | None, tokens: Tokens) -> str:
        return await asyncio.to_thread(self.tokenizer.decode, await self.tokenize(model, tokens))

    def check_model(self, model: str | None) -> None:
        if model and model != self.model_name:
            message = f"the model {model[:200]!r} does not exist: this server has {self.model_name!r}"
            raise RequestError(message, Code.NOT_FOUND, "model")

    def context_tokens(self) -> int | None:
        """None while no decode worker is ready."""
        try:
            return self.fleet.limits().context_tokens
        except RequestError:
            return None

    async def statuses(self) -> list[ServiceStatus]:
        """The gateway's own comes first."""
        others = await self.fleet.statuses()
        state = "ready" if self.fleet.healthy else "waiting" if self.fleet.started else "starting"
        return [ServiceStatus(role="gateway", state=state, requests=len(self._generations)), *others]

    def fail_all(self, message: str) -> None:
        for generation in self._generations:
            generation.fail(RequestError(message, Code.UNAVAILABLE))

    def _admit(self, jobs: int) -> None:
        if jobs > MAX_REQUEST_JOBS:
            raise RequestError(
                f"the prompts times n make {jobs} replies, but the limit is {MAX_REQUEST_JOBS}", field="n"
            )
        if self._jobs + jobs > MAX_JOBS:
            message = f"the server is full, with {self._jobs} replies in flight of at most {MAX_JOBS}: try again"
            raise RequestError(message, Code.RESOURCE_EXHAUSTED)
        self._jobs += jobs

    def _release(self, generation: Generation) -> None:
        self._jobs -= self._generations.pop(generation, 0)

    async def _start(self, generation: Generation, request: Request, sampling: Sampling, limits: Limits) -> None:
        prompts = await self._encode(request, sampling.n, limits)
        max_tokens = [reply_tokens(request, len(prompt_ids), limits) for prompt_ids in prompts]
        namespace = digest(request.tenant, (request.cache_salt or "").encode())
        stops, skip_special_tokens = tuple(sampling.stop), request.skip_special_tokens is not False
        stored = await asyncio.gather(*(self.fleet.stored_tokens(namespace, prompt_ids) for prompt_ids in prompts))
        for prompt_ids, most_tokens, stored_tokens in zip(prompts, max_tokens, stored, strict=True):
            replies = []
            for choice in range(sampling.n):
                own_sampling = for_choice(sampling, choice, most_tokens)
                plan = ReplyPlan(generation.choices + choice, prompt_ids, own_sampling, stops, namespace, stored_tokens)
                detokenizer = Detokenizer(self.tokenizer, skip_special_tokens=skip_special_tokens)
                replies.append(Reply(plan, detokenizer, self.fleet, generation))
            generation.start(len(prompt_ids), replies)

    async def _encode(self, request: Request, n: int, limits: Limits) -> list[list[int]]:
        prompts = await self._encoder.encode(request.prompts, limits, spare_tokens=1)
        field = field_of(request.prompts[0])
        # A start token alone is no prompt.
        if not all(prompts) or any(isinstance(prompt, Text) and not prompt.text for prompt in request.prompts):
            raise RequestError(f"{field} must not be empty", field=field)
        tokens, limit = n * sum(map(len, prompts)), max(_MIN_REQUEST_TOKENS, limits.context_tokens)
        if tokens > limit:
            raise RequestError(f"{field} times n makes {tokens} tokens, but the limit is {limit}", field=field)
        return prompts
