"""One version of a model that the gateway serves."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from splitfire.chat.chat_format import Chat, ChatFormat
from splitfire.chat.template import ChatTemplate, load_chat_template
from splitfire.errors import ConfigError, RequestError
from splitfire.kv.keys import digest
from splitfire.kv.spec import CacheGroup
from splitfire.loading.model_files import files_digest, read_files
from splitfire.models.families import read_spec
from splitfire.models.shard import cache_groups
from splitfire.services.gateway.adapters import ServedAdapter
from splitfire.services.gateway.admission import Admission, BodyShare
from splitfire.services.gateway.cluster import Cluster
from splitfire.services.gateway.compatibility import ModelIdentity, version_of
from splitfire.services.gateway.images.inputs import ImageInputs
from splitfire.services.gateway.observability import CHAT, COMPLETION, ModelMetrics
from splitfire.services.gateway.params import Prompt, Tokens
from splitfire.services.gateway.pooling.params import PoolingParams
from splitfire.services.gateway.prompt_tokenizer import uncut_limits
from splitfire.services.gateway.prompts import PromptEncoder
from splitfire.services.gateway.sampling import SamplingRules
from splitfire.services.gateway.tenants import Account
from splitfire.services.gateway.versions import ModelVersions
from splitfire.services.gateway.workers import WorkerPool
from splitfire.tokenizer.generation_config import read_generation_config
from splitfire.tokenizer.tokenizer import Tokenizer
from splitfire.tokenizer.tokenizer_files import read_tokenizer_files
from splitfire.tokenizer.vocabulary_digest import vocabulary_digest
from splitfire.v1.worker_pb2 import DescribeResponse

if TYPE_CHECKING:
    from splitfire.services.gateway.pooling.request import PoolingRequest

log = structlog.get_logger()


class ServedModel(ABC):
    """One version's tokeniser and workers. It may be made in any thread, and keeps nothing open in its folder."""

    admission: Admission
    encoder: PromptEncoder

    def __init__(
        self,
        family: ModelVersions,
        cluster: Cluster,
        folder: Path,
        config_digest: str,
        operations: Sequence[str],
        role: str,
        groups: Sequence[CacheGroup] = (),
    ) -> None:
        """`role` is that of the workers without which it cannot serve."""
        self.family = family
        self.name = family.config.name
        self.metrics: ModelMetrics = (
            family.versions[0].metrics if family.versions else ModelMetrics(self.name, operations)
        )
        if operations != self.metrics.operations:
            raise ConfigError(f"it is for {operations[0]}, but the model is for {self.metrics.operations[0]}")
        self.tokenizer: Tokenizer = _tokenizer(folder, family.versions)
        vocabulary = vocabulary_digest(self.tokenizer.files)
        self.identity = ModelIdentity(self.name, config_digest, vocabulary, files_digest(read_files(folder)))
        self.accepted: DescribeResponse | None = None  # its first worker, which fixes the weights and the KV type
        self.workers = WorkerPool(family.config, cluster, groups, self.metrics, role, family.wake)

    @property
    def names(self) -> tuple[str, ...]:
        """The model's names, and the aliases that its workers give it until another version has replaced it."""
        return self.family.config.names + (() if self._is_replaced else self.workers.aliases)

    @property
    def _is_replaced(self) -> bool:
        return not self.workers.is_open and self.family.is_open

    def answers_to(self, name: str) -> bool:
        return name in self.names or self.adapter(name) is not None

    def adapter(self, name: str | None) -> ServedAdapter | None:
        """Returns the adapter that a request's `model` selects, if this version serves it."""
        adapter = self.family.adapters.get(name or "")
        return adapter if adapter and not self._is_replaced and adapter.fits(self.as_generative()) else None

    def name_for(self, name: str | None) -> str:
        """Returns the `model` of the response to a request with this one."""
        return name if name and name in self.family.adapters else self.name

    def accept(self, worker: DescribeResponse) -> None:
        if not self.accepted:
            self.accepted, self.workers.version = worker, version_of(worker, self.identity)
            log.info("version opened", model=self.name, version=self.workers.version, source=worker.model)
        self.workers.accept(worker)

    async def tokenize(self, prompt: Prompt, namespace: bytes | None = None) -> list[int]:
        """Returns a prompt's tokens. Clients ask in order to learn whether it fits, so it may exceed the context.

        A chat needs the caller's cache `namespace`, in which its images are kept.
        """
        images = self.as_generative().images if isinstance(prompt, Chat) else None
        limits = uncut_limits(self.workers.limits())
        with self.admission.tokenizing():
            if images and isinstance(prompt, Chat) and prompt.images:
                assert namespace, "images are never shared between tenants"
                with BodyShare(images.fetched) as fetched:
                    return (await images.encode(self.encoder, prompt, limits, 0, namespace, fetched))[0]
            return (await self.encoder.encode([prompt], limits))[0]

    async def detokenize(self, tokens: Tokens, *, skips_special: bool = False) -> str:
        return await self.encoder.decode(await self.tokenize(tokens), skips_special)

    @abstractmethod
    def as_generative(self) -> "GenerativeModel":
        """Returns the model itself, or raises RequestError if it generates no text."""

    @abstractmethod
    def pooling_request(self, params: PoolingParams, account: Account) -> "PoolingRequest":
        """Makes a request for embeddings or a rerank, or raises RequestError if the model cannot serve it."""

    def context_tokens(self) -> int | None:
        """Returns the longest sequence that the workers take, or None until a worker has been ready."""
        try:
            return self.workers.limits().context_tokens
        except RequestError:
            return None

    def clear_cache(self) -> None:  # noqa: B027
        """Forgets whatever the gateway itself keeps of earlier prompts."""

    def close(self) -> None:
        self.encoder.close()


class GenerativeModel(ServedModel):
    """A model that generates text, with its chat format and sampling defaults."""

    def __init__(self, family: ModelVersions, cluster: Cluster, folder: Path, media_domains: tuple[str, ...]) -> None:
        self.spec = spec = read_spec(folder)
        config = family.config
        super().__init__(family, cluster, folder, spec.digest(), (CHAT, COMPLETION), "decode", cache_groups(spec))
        self.prefix_caching = config.prefix_caching
        self.admission = Admission(family.capacity, config.max_queued_requests)
        self.images = ImageInputs(config, media_domains, folder, self.tokenizer, self.workers)
        self.workers.embedding_bytes = 4 * spec.hidden
        template = load_chat_template(folder, self.tokenizer.named_tokens, config.chat_template)
        self.chat_format = ChatFormat(
            template,
            self.tokenizer,
            config.tool_call_parser,
            config.reasoning_parser,
            config.template_defaults,
            self.images.tokens,
        )
        self.encoder = PromptEncoder(self.tokenizer, self.chat_format)
        defaults = read_generation_config(
            folder, self.tokenizer.eos_id, config.generation_config, config.generation_overrides
        )
        defaults = replace(defaults, end_token_ids=defaults.end_token_ids | self.chat_format.end_token_ids)
        self.sampling_rules = SamplingRules(defaults, self.tokenizer, config.seed)
        sources = (template.source, template.for_tools.source) if isinstance(template, ChatTemplate) else ()
        chat = (sources, config.template_defaults, config.tool_call_parser, config.reasoning_parser)
        files = self.tokenizer.files  # whole, since its merges and its settings decide a prompt's tokens too
        self._text_digest = digest(
            files.data,
            (ascii((files.config, files.added, files.special, chat, defaults)) + self.images.settings).encode(),
        )

    def as_generative(self) -> "GenerativeModel":
        return self

    def pooling_request(self, params: PoolingParams, account: Account) -> "PoolingRequest":
        needed = "embeddings need an embedding model" if params.query is None else "a rerank needs a reranker"
        raise RequestError(f"{self.name} generates text, and {needed}", field="model")

    def clear_cache(self) -> None:
        self.images.clear_cache()

    def close(self) -> None:
        self.images.close()
        super().close()

    def fingerprint(self, adapter: ServedAdapter | None = None) -> str:
        """Returns a `system_fingerprint`: equal requests with equal seeds and fingerprints get the same bits.

        It covers the tokeniser, the chat format and defaults, the adapter, and the workers' weights, KV type, numerics
        and back end. While the workers differ in those, the bits depend on the routing, so each request gets a new one.
        `--no-batch-invariant` gives up that promise, and has fingerprints of its own.
        """
        (cache_root, kernels), *others = self.workers.numerics()
        if others:
            return unique_fingerprint()
        adapted = (adapter.content.digest,) if adapter else ()
        return f"fp_{digest(self._text_digest, cache_root, kernels.encode(), *adapted).hex()[:12]}"


def _tokenizer(folder: Path, others: Sequence[ServedModel]) -> Tokenizer:
    """Returns another version's tokeniser if it is the same, since building one stalls every stream."""
    files = read_tokenizer_files(folder)
    for known in (other.tokenizer for other in others):
        if files and files.path.name == known.files.path.name and replace(files, path=known.files.path) == known.files:
            return known
    return Tokenizer(files or folder)


def unique_fingerprint() -> str:
    """Returns a `system_fingerprint` that promises the same bits as no other response."""
    return f"fp_{secrets.token_hex(6)}"
