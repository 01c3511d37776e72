"""What a node shows to etcd, read from its files. No error quotes a file."""

import os
import ssl
import stat

from mq.process.supervision import StoreCredentials
from mq.protocol.errors import InvalidConfig

_MAX_PASSWORD_BYTES = 1024


def tls_context(credentials: StoreCredentials) -> ssl.SSLContext | None:
    """TLS is on once any of its files is given."""
    if not (credentials.ca_file or credentials.cert_file):
        return None
    try:
        context = ssl.create_default_context(cafile=credentials.ca_file)
        if credentials.cert_file:
            context.load_cert_chain(credentials.cert_file, credentials.key_file, password="")
            _check_private(credentials.key_file or credentials.cert_file)
    except OSError as error:
        raise InvalidConfig(
            f"Cannot load the store's TLS files: {error}. store_ca_file, store_cert_file and "
            "store_key_file take PEM files, and the key must have no password."
        ) from None
    return context


def read_password(credentials: StoreCredentials) -> str | None:
    if (path := credentials.password_file) is None:
        return None
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_PASSWORD_BYTES + 1)
        lines = content.decode("utf-8-sig").rstrip("\r\n").splitlines()
        _check_private(path)
    except OSError as error:
        # The setting may have been given the password itself.
        raise InvalidConfig(
            f"store_password_file: cannot read the file: {error.strerror}. Give the path of a file "
            "that holds the password."
        ) from None
    except UnicodeDecodeError:
        lines = []
    if len(lines) != 1 or "\0" in lines[0] or len(content) > _MAX_PASSWORD_BYTES:
        raise InvalidConfig(
            f"store_password_file: {path} must hold the password alone, as one line of UTF-8."
        )
    return lines[0]


def _check_private(path: str) -> None:
    if os.stat(path).st_mode & (stat.S_IROTH | stat.S_IWOTH):
        raise InvalidConfig(
            f"{path} lets its reader change the store, and is open to every user of this machine. "
            f"Run `chmod 600 {path}`, and replace it if others may have read it."
        )
