"""The models that a gateway serves: which of them a worker or a request belongs to, and when one comes and goes."""

import asyncio
import contextlib
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import grpc
import structlog

from splitfire.config import GatewayConfig, ModelConfig
from splitfire.errors import CheckpointError, Code, RequestError, SplitfireError
from splitfire.loading.model_files import Files, files_digest, write_files
from splitfire.loading.source import resolve_model
from splitfire.models.families import generates
from splitfire.services.gateway.cluster import Cluster
from splitfire.services.gateway.compatibility import differences, incompatibility
from splitfire.services.gateway.link import Refusal, WorkerLink
from splitfire.services.gateway.served_model import GenerativeModel, ServedModel
from splitfire.services.gateway.versions import ModelVersions
from splitfire.services.gateway.workers import WorkerPool
from splitfire.telemetry.logs import describe_failure
from splitfire.v1.worker_pb2 import DescribeResponse

log = structlog.get_logger()

SWEEP_S = 1.0
# Files that could not be opened are fetched again after this long, since the cause may have been a full disk.
RETRY_FILES_S = 30.0
_FIRST_DECODE_WAIT_S = 1.0
_ROLLOUT_HINT = "; to serve it as another model or version, give it --served-model-name"


class ModelRegistry:
    """Starts with the configured models, and adds each model and version that a worker announces."""

    def __init__(self, config: GatewayConfig) -> None:
        if not (config.is_restart or any(generates(_folder(model), model.runner) for model in config.models)):
            config = _for_pooling(config, _folder(config.models[0]))
        self._config = config
        self.cluster = Cluster(config, self._find_pool)
        self._models = [ModelVersions(model, is_configured=True) for model in config.models]
        self._failures: dict[tuple[str, str], tuple[str, float]] = {}  # by name and files: the cause, and until when
        for model in self._models:
            try:
                self._add(model, self._open(model, _folder(model.config)))
            except (SplitfireError, OSError) as error:
                if not config.is_restart:
                    raise
                # The workers of `serve` keep the files that they loaded, and announce them.
                log.warning("a model will be opened from its workers", model=model.config.name, cause=str(error))

    async def run(self) -> None:
        """Keeps every service connected, and drops the versions that have gone, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.cluster.follow())
            while True:
                await asyncio.sleep(SWEEP_S)
                self._sweep()

    # What requests ask.

    def configured(self) -> list[ModelVersions]:
        """Returns the models of the gateway's own flags. After a restart, one may have no version yet."""
        return [model for model in self._models if model.is_configured]

    def models(self) -> list[ModelVersions]:
        return [model for model in self._models if model.versions]

    def listed(self) -> list[ModelVersions]:
        """Returns the models that clients are told of.

        A gateway always has a MODEL, if only the default. Unless that was given a name, it is left out while only other
        models have had workers.
        """
        (first, *others), models = self.configured(), self.models()
        is_placeholder = not (others or first.config.served_model_names or first.has_had_workers)
        return models[1:] if models[1:] and is_placeholder else models

    def find(self, name: str | None) -> ServedModel:
        """Returns the first version, as `ModelVersions.ranked` has them, that answers to a name or an alias."""
        if not name:
            if (listed := self.listed())[1:] or self._config.models[1:]:
                raise RequestError(f"model is required, since this server has {self._names()}", field="model")
            if not listed:
                raise _not_loaded(self._config.models[0].name)
            return listed[0].ranked()[0]
        # No worker's alias can take a model's own name, or an adapter's.
        owner = self._named(name) or self._with_adapter(name)
        for model in [owner] if owner else self._models:
            for version in model.ranked():
                if version.answers_to(name):
                    return version
        if any(name in model.config.names or name in model.missing_adapters for model in self.configured()):
            raise _not_loaded(name)
        message = f"the model {name[:200]!r} does not exist: this server has {self._names()}"
        raise RequestError(message, Code.NOT_FOUND, "model")

    def names(self) -> list[str]:
        """Lists every name that a request can use."""
        versions = [version for model in self.listed() for version in model.ranked()]
        adapters = (name for version in versions for name in version.family.adapters if version.adapter(name))
        return list(dict.fromkeys([*(name for version in versions for name in version.names), *adapters]))

    def _names(self) -> str:
        unopened = (model.config.name for model in self.configured() if not model.versions)
        return ", ".join(map(repr, [*self.names(), *unopened]))

    def _named(self, name: str) -> ModelVersions | None:
        return next((model for model in self._models if name in model.config.names), None)

    def _with_adapter(self, name: str) -> ModelVersions | None:
        return next((model for model in self._models if name in model.adapters), None)

    # Where a worker belongs.

    async def _find_pool(self, link: WorkerLink) -> WorkerPool | None:
        """See `FindPool`."""
        worker = link.description
        if worker.role != link.role:
            raise Refusal(f"it is a {worker.role} worker, but was listed as {link.role}")
        if worker.instance_id in self.cluster.living_workers():
            raise Refusal("it is already in use at another address")
        version = await (self._announced_version(link) if worker.files_digest else self._matching_version(worker))
        if version is None:
            return None
        _check_lora(worker, version)
        version.accept(worker)
        return version.workers

    async def _matching_version(self, worker: DescribeResponse) -> ServedModel | None:
        """Places a worker that is no version of its own. It must match the workers that its model already has."""
        model = self._configured_model(worker)
        versions = [version for version in model.ranked() if version.accepted] or model.versions
        causes = [incompatibility(worker, version.identity, version.accepted) for version in versions]
        if all(causes):
            raise Refusal(f"{causes[0]}{'' if worker.served_model_names else _ROLLOUT_HINT}")
        version = versions[causes.index(None)]
        if version.accepted or worker.role == version.workers.role:
            return version
        with contextlib.suppress(TimeoutError):  # the first decode worker fixes the weights
            await asyncio.wait_for(self.cluster.until(lambda: model.has_had_workers), _FIRST_DECODE_WAIT_S)
        return None

    def _configured_model(self, worker: DescribeResponse) -> ModelVersions:
        """Tells a worker's model by its name, by its config and vocabulary, or by the MODEL that it was given."""
        models = self.configured()
        if len(models) == 1:
            return models[0]
        if worker.served_model_names:
            models = [model for model in models if worker.served_model_names[0] in model.config.names]
        else:
            models = [model for model in models if not incompatibility(worker, model.versions[0].identity, None)]
        if len(models) > 1:
            models = [model for model in models if model.config.model == worker.model]
        if len(models) != 1:
            raise Refusal(f"its model, {worker.model}, is not one of the gateway's{_ROLLOUT_HINT}")
        return models[0]

    async def _announced_version(self, link: WorkerLink) -> ServedModel | None:
        """Places a worker that has a name and files of its own, and opens its model or its version if that is new."""
        worker = link.description
        if not (model := self._named(name := worker.served_model_names[0])):
            if self._with_adapter(name):
                raise Refusal(f"its name, {name}, is that of a LoRA adapter")
            config = replace(self._config.model_defaults, model=worker.model, served_model_names=(name,))
            self._models.append(model := ModelVersions(config, is_configured=False))
        if version := _version_of(model, worker):
            if cause := incompatibility(worker, version.identity, None):  # another release may read them otherwise
                raise Refusal(cause)
            return version
        async with model.opening:
            if not _version_of(model, worker):
                self._add(model, version := await self._open_announced(model, link))
                if not incompatibility(worker, version.identity, None):
                    version.accept(worker)
        return None

    async def _open_announced(self, model: ModelVersions, link: WorkerLink) -> ServedModel:
        key = model.config.name, link.description.files_digest
        if key not in self._failures:
            try:
                return await asyncio.to_thread(self._open_files, model, await link.fetch_files(), key[1])
            except grpc.RpcError:
                raise
            except (SplitfireError, OSError) as error:
                cause = str(error)
            except Exception as error:  # one model's files must not end the gateway of all
                log.error("a worker's files could not be opened", exception=describe_failure(error))
                cause = "an internal error; the gateway's log has the cause"
            self._failures[key] = cause, time.monotonic() + RETRY_FILES_S
        raise Refusal(f"the gateway cannot serve it as {model.config.name}: {self._failures[key][0]}")

    def _open_files(self, model: ModelVersions, files: Files, expected_digest: str) -> ServedModel:
        if files_digest(files) != expected_digest:
            raise CheckpointError("its files are not those that it announced")
        with tempfile.TemporaryDirectory(prefix="splitfire-model-") as folder:
            write_files(files, Path(folder))
            try:
                return self._open(model, Path(folder))
            except CheckpointError as error:
                raise CheckpointError(str(error).replace(f"{folder}/", "its ")) from None

    def _open(self, model: ModelVersions, folder: Path) -> ServedModel:
        if generates(folder, model.config.runner):
            return GenerativeModel(model, self.cluster, folder, self._config.allowed_media_domains)
        from splitfire.services.gateway.pooling.model import PoolingModel  # imports numpy

        return PoolingModel(model, self.cluster, folder)

    def _add(self, model: ModelVersions, version: ServedModel) -> None:
        model.add(version)
        self.cluster.pools.append(version.workers)

    # What has gone.

    def _sweep(self) -> None:
        now_s = time.monotonic()
        self._failures = {key: failure for key, failure in self._failures.items() if failure[1] > now_s}
        for model in [model for model in self._models if not model.opening.locked()]:
            model.warn_of_unused_workers()
            gone = [version for version in model.versions if version.workers.has_gone(model.config.queue_timeout_s)]
            stays = model.is_configured or len(gone) < len(model.versions)
            # While no version is open, requests wait in the queue of the one that ranks first.
            kept = [*model.ranked()[:1], *model.versions[: model.is_configured]] if stays else []
            for version in gone:
                if version not in kept:
                    log.info("version dropped", model=version.name, version=version.workers.version)
                    model.drop(version)
            if not stays:
                self._models.remove(model)


def _folder(model: ModelConfig) -> Path:
    return resolve_model(model.model, model.revision, weights=False)


def _not_loaded(name: str) -> RequestError:
    return RequestError(f"{name!r} is not loaded since the gateway restarted: its log has the cause", Code.UNAVAILABLE)


def _check_lora(worker: DescribeResponse, version: ServedModel) -> None:
    """Refuses a worker that could not take all of its model's requests, since any job may fail over to it."""
    model = version.family
    needed = model.config.max_lora_rank if model.is_configured or model.adapters else 0
    if isinstance(version, GenerativeModel) and worker.max_lora_rank < needed:
        raise Refusal(f"the gateway serves LoRA adapters, so it needs --enable-lora --max-lora-rank {needed}")


def _version_of(model: ModelVersions, worker: DescribeResponse) -> ServedModel | None:
    """Returns the version with the worker's files and weights, or else one with its files and no weights yet."""
    versions = [version for version in model.versions if version.identity.files_digest == worker.files_digest]
    same = [version for version in versions if version.accepted and not differences(worker, version.accepted)]
    return next(iter(same or [version for version in versions if not version.accepted]), None)


def _for_pooling(config: GatewayConfig, folder: Path) -> GatewayConfig:
    """Returns the config of a gateway of embedders and rerankers, which expects no decode worker and no store."""
    from splitfire.models.pooling import read_pooling_spec  # imports numpy
    from splitfire.planning.pooling_flags import check_gateway_flags

    return check_gateway_flags(config, read_pooling_spec(folder))
