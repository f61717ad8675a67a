"""Which workers may serve side by side."""

from splitfire.v1.worker_pb2 import DescribeResponse

_FIELDS = {"vocab_size": "vocab_size", "weights_digest": "weights", "kv_dtype": "kv_dtype"}


def objection(
    worker: DescribeResponse, role: str, model_name: str, config_digest: str, accepted: DescribeResponse | None
) -> str | None:
    """Why the worker cannot be used, if it cannot.

    Another numerics version is no objection, so that a release can be rolled out. Its blocks have other keys.
    """
    if worker.role != role:
        return f"it is a {worker.role} worker, but was listed as {role}"
    differences = [
        f"{name} ({str(getattr(worker, field))[:16]}, not {str(getattr(accepted, field))[:16]})"
        for field, name in _FIELDS.items()
        if accepted and getattr(worker, field) != getattr(accepted, field)
    ]
    causes = [f"it differs from the first decode worker in {' and '.join(differences)}"] if differences else []
    if worker.config_digest != config_digest:
        causes.insert(0, f"it serves another model: its config differs from that of the gateway's {model_name}")
    return "; ".join(causes) or None
