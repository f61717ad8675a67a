"""Loads and unloads a gateway's LoRA adapters, whose names share one space with those of its models."""

import asyncio
from pathlib import Path

import structlog

from splitfire.errors import CheckpointError, Code, ConfigError, RequestError
from splitfire.services.gateway.adapters import ServedAdapter, open_adapter
from splitfire.services.gateway.registry import ModelRegistry
from splitfire.services.gateway.served_model import GenerativeModel
from splitfire.services.gateway.versions import ModelVersions

log = structlog.get_logger()

FIRST_RETRY_S = 0.1
MAX_RETRY_S = 10.0


class AdapterCatalog:
    """Starts with the adapters of --lora-modules. A request keeps the adapter that it began with, whatever follows."""

    def __init__(self, registry: ModelRegistry, is_restart: bool) -> None:
        self._registry = registry
        self._changing = asyncio.Lock()
        self._causes: dict[str, str] = {}  # by adapter: why it is missing, as last logged
        for model in registry.models():
            for name, folder in model.config.lora_modules.items():
                if not (versions := _generative(model)):
                    raise ConfigError(f"--lora-modules: {model.config.name} generates no text, so it takes no adapters")
                if self._is_model(name):
                    raise ConfigError(f"--lora-modules: {name!r} is already the name of a model")
                try:
                    _add(model, open_adapter(name, Path(folder), versions, model.config.max_lora_rank))
                except CheckpointError as error:
                    if not is_restart:
                        raise
                    self._report_missing(name, error)

    async def load_missing(self) -> None:
        """Retries the adapters of --lora-modules that a restart had to leave out, and returns when none is left."""
        wait_s = FIRST_RETRY_S
        while models := [model for model in self._registry.configured() if model.missing_adapters]:
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, MAX_RETRY_S)
            for model in models:
                for name in list(model.missing_adapters):
                    await self._retry(model, name)

    async def load(self, name: str, folder: Path, base: str | None, replaces: bool) -> None:
        """Raises RequestError and changes nothing, unless the adapter can be served."""
        async with self._changing:
            if self._is_model(name):
                raise RequestError(f"{name!r} is the name of a model", field="lora_name")
            owner = self._owner(name)
            model = self._base_model(base or (owner.config.name if owner else None))
            if owner and not (owner is model and (replaces or name in model.missing_adapters)):
                advice = "unload it first" + ", or set load_inplace" * (owner is model)
                raise RequestError(f"the adapter {name!r} is already loaded: {advice}", field="lora_name")
            workers = (link.description for version in model.versions for link in version.workers.links())
            if not (max_rank := min([model.config.max_lora_rank, *(each.max_lora_rank for each in workers)])):
                raise RequestError(f"a worker of {model.config.name} was started without --enable-lora")
            try:
                _add(model, await asyncio.to_thread(open_adapter, name, folder, _generative(model), max_rank))
            except CheckpointError as error:
                raise RequestError(str(error)) from None

    async def unload(self, name: str) -> None:
        async with self._changing:
            if not (model := self._owner(name)):
                raise RequestError(f"no adapter {name[:200]!r} is loaded", Code.NOT_FOUND, "lora_name")
            self._base_model(model.config.name)
            model.adapters.pop(name, None)
            model.missing_adapters.pop(name, None)
            log.info("adapter unloaded", adapter=name)
            model.wake()  # the requests that wait for a worker now fail

    async def _retry(self, model: ModelVersions, name: str) -> None:
        async with self._changing:
            if (folder := model.missing_adapters.get(name)) and (versions := _generative(model)):
                max_rank = model.config.max_lora_rank
                try:
                    _add(model, await asyncio.to_thread(open_adapter, name, Path(folder), versions, max_rank))
                except CheckpointError as error:
                    self._report_missing(name, error)

    def _report_missing(self, name: str, error: CheckpointError) -> None:
        if self._causes.get(name) != str(error):
            self._causes[name] = str(error)
            log.error("an adapter is left out until it can be loaded", adapter=name, cause=str(error))

    def _is_model(self, name: str) -> bool:
        return any(name in version.names for model in self._registry.models() for version in model.versions)

    def _owner(self, name: str) -> ModelVersions | None:
        return next((each for each in self._registry.models() if name in each.adapters | each.missing_adapters), None)

    def _base_model(self, name: str | None) -> ModelVersions:
        """Returns the named model, or the only one, of those whose adapters may be changed."""
        models = [each for each in self._registry.listed() if each.config.runtime_lora_updating and _generative(each)]
        chosen = [self._registry.find(name).family] if name else models
        if len(chosen) != 1 or chosen[0] not in models:
            names = ", ".join(repr(each.config.name) for each in models) or "none"
            message = f"base_model_name must be one of the models whose adapters may be changed: {names}"
            raise RequestError(message, field="base_model_name")
        return chosen[0]


def _generative(model: ModelVersions) -> list[GenerativeModel]:
    return [version for version in model.ranked() if isinstance(version, GenerativeModel)]


def _add(model: ModelVersions, adapter: ServedAdapter) -> None:
    model.adapters[adapter.name] = adapter
    model.missing_adapters.pop(adapter.name, None)
    log.info("adapter loaded", adapter=adapter.name, model=model.config.name, digest=adapter.content.digest.hex()[:12])
