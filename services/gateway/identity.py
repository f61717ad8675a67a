"""The compatibility check: which workers may serve side by side, behind this gateway."""

from dataclasses import dataclass

from splitfire.v1.worker_pb2 import DescribeResponse

_FIELDS = {"vocab_size": "vocab_size", "weights_digest": "weights", "kv_dtype": "kv_dtype"}


@dataclass(frozen=True)
class ModelIdentity:
    """What the gateway has read from its own copy of the model."""

    name: str
    config_digest: str
    vocabulary_digest: str


def incompatibility(
    worker: DescribeResponse, role: str, model: ModelIdentity, accepted: DescribeResponse | None
) -> str | None:
    """Returns why the worker cannot be used, if it cannot.

    Another numerics version is compatible, so that a release can be rolled out. Its blocks have other keys.
    """
    if worker.role != role:
        return f"it is a {worker.role} worker, but was listed as {role}"
    causes = []
    if worker.config_digest != model.config_digest:
        causes.append(f"it serves another model: its config differs from that of the gateway's {model.name}")
    if not worker.vocabulary_digest:
        causes.append("its model's folder has no tokeniser, so its vocabulary cannot be compared with the gateway's")
    elif worker.vocabulary_digest != model.vocabulary_digest:
        causes.append(f"its tokeniser's vocabulary differs from that of the gateway's {model.name}")
    differences = [
        f"{name} ({str(getattr(worker, field))[:16]}, not {str(getattr(accepted, field))[:16]})"
        for field, name in _FIELDS.items()
        if accepted and getattr(worker, field) != getattr(accepted, field)
    ]
    if differences:
        causes.append(f"it differs from the first decode worker in {' and '.join(differences)}")
    return "; ".join(causes) or None
