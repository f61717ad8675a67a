"""The versions of one model, and how new requests are shared among them."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

import structlog

from splitfire.config import ModelConfig
from splitfire.services.gateway.admission import Capacity
from splitfire.services.gateway.compatibility import differences

if TYPE_CHECKING:
    from splitfire.services.gateway.adapters import ServedAdapter
    from splitfire.services.gateway.served_model import ServedModel

log = structlog.get_logger()

Suits = Callable[["ServedModel"], bool]


class ModelVersions:
    """All that a gateway serves under one name. The versions share the model's settings, admission and metrics."""

    def __init__(self, config: ModelConfig, *, is_configured: bool) -> None:
        """A model that is not configured is known only from its workers. A configured one's first version stays."""
        self.config = config
        self.is_configured = is_configured
        self.versions: list[ServedModel] = []  # oldest first
        self.adapters: dict[str, ServedAdapter] = {}  # by name
        self.missing_adapters = dict(config.lora_modules)  # the folders of those that have yet to be loaded
        self.opening = asyncio.Lock()  # held while a new version's files are fetched and read
        self._credits: dict[ServedModel, int] = {}
        self._unused: set[ServedModel] = set()  # the versions that have been warned of

    def add(self, version: "ServedModel") -> None:
        if self.versions:
            version.admission = self.versions[0].admission
        self.versions.append(version)

    def drop(self, version: "ServedModel") -> None:
        self.versions.remove(version)
        self._credits.pop(version, None)
        version.workers.close()
        version.close()

    @property
    def has_had_workers(self) -> bool:
        return any(version.accepted for version in self.versions)

    @property
    def is_open(self) -> bool:
        """Whether a new request would find a worker."""
        return any(version.workers.is_open for version in self.versions)

    def capacity(self) -> Capacity:
        """Returns that of the versions that take new requests, or while none does, that of the last."""
        pools = [each.workers for each in self.versions if each.workers.is_open]
        pools = pools or [each.workers for each in self.ranked()[:1]]
        return Capacity(sum(each.capacity.sequences for each in pools), sum(each.capacity.kv_tokens for each in pools))

    def ranked(self) -> list["ServedModel"]:
        """Lists the versions that take new requests, largest first, and then the others, the latest to close first."""

        def rank(version: "ServedModel") -> tuple[bool, float]:
            workers = version.workers
            return workers.is_open, workers.capacity.sequences if workers.is_open else workers.closed_at_s

        return sorted(self.versions, key=rank, reverse=True)

    def choose(self, name: str | None, suits: Suits | None = None) -> "ServedModel | None":
        """Returns the version for a new request, or None if none has a worker. One that `suits` it is preferred.

        Versions take turns in proportion to their capacity, by smooth weighted round robin. One that is full is left
        out, so that a slow version does not gather a queue while another has room.
        """
        versions = [each for each in self.versions if each.workers.is_open and (not name or each.answers_to(name))]
        if len(versions) > 1 and suits:
            versions = list(filter(suits, versions)) or versions
        if len(versions) <= 1:
            return versions[0] if versions else None
        weights = {each: each.workers.capacity.sequences for each in versions if _load(each) < 1}
        if not weights:
            return min(versions, key=_load)
        for version, weight in weights.items():
            self._credits[version] = self._credits.get(version, 0) + weight
        chosen = max(weights, key=self._credits.__getitem__)
        self._credits[chosen] -= sum(weights.values())
        return chosen

    def wake(self) -> None:
        """Retries the requests that wait for any version, since one has just begun to take them."""
        for version in self.versions:
            version.workers.on_change()

    def warn_of_unused_workers(self) -> None:
        """Says once why a version that has only ever had prefill workers is not the one that serves."""
        unused = {each for each in self.versions if each.workers.links() and not each.workers.description}
        if not self.is_open:
            return
        serving = self.ranked()[0]
        for version in unused - self._unused:
            assert version.accepted and serving.accepted
            causes = differences(version.accepted, serving.accepted)
            if version.identity.files_digest != serving.identity.files_digest:
                causes.append("config, tokeniser or templates")
            log.warning(
                "a version has only prefill workers, which are idle until it has a decode worker",
                model=version.name,
                version=version.workers.version,
                differs_in=" and ".join(causes),
            )
        self._unused = unused


def _load(version: "ServedModel") -> float:
    return version.workers.requests / max(version.workers.capacity.sequences, 1)
