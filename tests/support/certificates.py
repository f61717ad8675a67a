"""Certificate files from a throwaway authority."""

import ssl
import tempfile
from pathlib import Path

import trustme

from splitfire.config import Security


class Authority:
    def __init__(self, parent):
        self._folder = Path(tempfile.mkdtemp(dir=parent))
        self._ca = trustme.CA()
        self.path = self._write(self._ca.cert_pem)

    def issue(self, name="127.0.0.1", mutual=True, token=None, **settings):
        leaf = self._ca.issue_cert(name, **settings)
        cert, key = self._write(leaf.cert_chain_pems[0]), self._write(leaf.private_key_pem)
        return Security(token, cert, key, self.path if mutual else None)

    def context(self):
        return ssl.create_default_context(cafile=self.path)

    def _write(self, pem):
        path = self._folder / f"{len(list(self._folder.iterdir()))}.pem"
        pem.write_to_path(path)
        return str(path)


def tls_flags(security):
    flags = {"--tls-cert": security.tls_cert, "--tls-key": security.tls_key, "--tls-ca": security.tls_ca}
    return [f"{flag}={path}" for flag, path in flags.items() if path]
