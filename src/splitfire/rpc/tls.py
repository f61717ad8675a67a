"""Reads and checks TLS certificate files. gRPC itself does not say what is wrong with one."""

import ssl
from contextlib import suppress
from pathlib import Path

from splitfire.config import Security
from splitfire.errors import ConfigError

_HANDSHAKE_ROUNDS = 4


def read_identity(security: Security) -> tuple[bytes, bytes]:
    """Returns the private key and the certificate chain."""
    assert security.tls_key and security.tls_cert
    return _read("--tls-key", security.tls_key), _read("--tls-cert", security.tls_cert)


def read_roots(ca: str | None, own_cert: str | None = None) -> bytes:
    """Returns the trusted roots: `ca`, or else the system's and our own certificate, which peers may share."""
    if ca:
        _trusting("--tls-ca", ca)
        return _read("--tls-ca", ca)
    files = filter(None, (ssl.get_default_verify_paths().cafile, own_cert))
    return b"\n".join(_read("the certificates in", file) for file in files)


def check_tls(security: Security) -> None:
    if not (security.tls_cert or security.tls_key or security.tls_ca):
        return
    if not (security.tls_cert and security.tls_key):
        raise ConfigError("TLS needs both --tls-cert and --tls-key")
    client = own_certificate_context(security.tls_cert)
    server = _identify(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), security)
    if security.tls_ca:
        _trusting("--tls-ca", security.tls_ca)
    if fault := _handshake(client, server, None):
        raise ConfigError(f"--tls-cert {security.tls_cert} cannot serve: {fault}")


def check_mutual_tls(security: Security, server_name: str) -> None:
    """Checks that services that share this one certificate can reach each other at `server_name` by mutual TLS."""
    assert security.tls_ca
    client = _identify(_trusting("--tls-ca", security.tls_ca), security)
    server = _identify(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), security)
    server.load_verify_locations(security.tls_ca)
    server.verify_mode = ssl.CERT_REQUIRED
    if fault := _handshake(client, server, server_name):
        raise ConfigError(
            f"with --tls-ca, --tls-cert must be from that authority, for {server_name}, "
            f"and for both servers and clients: {fault}"
        )


def server_context(security: Security, protocol: str) -> ssl.SSLContext | None:
    """Returns the TLS context of a gateway's port, if it has a certificate. Clients have keys, not certificates."""
    if not security.tls_cert:
        return None
    context = _identify(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), security)
    context.set_alpn_protocols([protocol])
    return context


def own_certificate_context(cert: str) -> ssl.SSLContext:
    """Returns a client context that trusts only this certificate, whatever its names, to call our own server."""
    context = _trusting("--tls-cert", cert)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _trusting(flag: str, path: str) -> ssl.SSLContext:
    _read(flag, path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise ConfigError(f"{flag} {path} is not a certificate in PEM") from None
    return context


def _identify(context: ssl.SSLContext, security: Security) -> ssl.SSLContext:
    def refuse_passphrase() -> str:
        raise ConfigError(f"--tls-key {security.tls_key} has a passphrase: remove it with `openssl pkey`")

    assert security.tls_cert
    key, _ = read_identity(security)
    if b"PRIVATE KEY-----" not in key:
        raise ConfigError(f"--tls-key {security.tls_key} is not a private key in PEM")
    try:
        context.load_cert_chain(security.tls_cert, security.tls_key, refuse_passphrase)
    except ssl.SSLError as error:
        cause = (error.reason or "one of them is damaged").lower().replace("_", " ")
        raise ConfigError(
            f"--tls-key {security.tls_key} does not go with --tls-cert {security.tls_cert}: {cause}"
        ) from None
    return context


def _handshake(client: ssl.SSLContext, server: ssl.SSLContext, server_name: str | None) -> str | None:
    """Runs a TLS handshake in memory, and returns why it failed, if it did."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = (client.wrap_bio(down, up, server_hostname=server_name), server.wrap_bio(up, down, server_side=True))
    try:
        for end in ends * _HANDSHAKE_ROUNDS:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        return str(getattr(error, "verify_message", error.reason))
    return None


def _read(flag: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {flag} {path}: {error.strerror}") from None
