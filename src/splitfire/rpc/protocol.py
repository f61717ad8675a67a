"""An old name for part of `splitfire.rpc.channels`."""

from splitfire.rpc.channels import PROTOCOL_METADATA, protocol_mismatch

__all__ = ["PROTOCOL_METADATA", "protocol_mismatch"]
