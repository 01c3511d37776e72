"""The Kafka listener's PEM files, as a server's TLS context or one line on what is wrong."""

import os
import ssl
import stat
from pathlib import Path
from typing import NoReturn

from mq.protocol.errors import InvalidConfig

_MISMATCHES = ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
_CONVERT = "A PKCS #12 or DER file can be converted with `openssl pkcs12` or `openssl x509`."


def server_context(cert_file: Path, key_file: Path | None, ca_file: Path | None) -> ssl.SSLContext:
    """With `ca_file`, every client must show a certificate from it. No error quotes a file."""
    context = _new_context()
    _load_certificates(_new_context(), "kafka_cert_file", cert_file)
    _load_key(context, cert_file, key_file)
    if ca_file:
        _load_certificates(context, "kafka_ca_file", ca_file)
        if _mode_of("kafka_ca_file", ca_file) & stat.S_IWOTH:
            raise InvalidConfig(
                f"kafka_ca_file: every user of this machine can write {ca_file}, and so could "
                f"take any name. Run `chmod o-w {ca_file}`."
            )
        context.verify_mode = ssl.CERT_REQUIRED
        # An intermediate authority is enough, so that the rest of its root need not be trusted.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _new_context() -> ssl.SSLContext:
    """It trusts none of the system's authorities."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # A connection has one certificate for all its life, and no ticket stands in for it.
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    return context


def _load_certificates(context: ssl.SSLContext, setting: str, file: Path) -> None:
    _mode_of(setting, file)
    try:
        context.load_verify_locations(file)
    except OSError:
        raise InvalidConfig(
            f"{setting}: {file} holds no certificate in PEM form, or a damaged one. {_CONVERT}"
        ) from None
    if context.cert_store_stats()["crl"]:
        raise InvalidConfig(
            f"{setting}: {file} holds a revocation list, which mq would not apply. Remove it, and "
            "use `mq key revoke-certificates`."
        )


def _load_key(context: ssl.SSLContext, cert_file: Path, key_file: Path | None) -> None:
    setting, file = ("kafka_key_file", key_file) if key_file else ("kafka_cert_file", cert_file)

    def refuse_password() -> NoReturn:
        raise InvalidConfig(
            f"{setting}: the key in {file} has a password. Make a copy without one, with "
            f"`openssl pkey -in {file} -out FILE`."
        )

    mode = _mode_of(setting, file)
    try:
        context.load_cert_chain(cert_file, key_file, refuse_password)
    except OSError as error:
        reason = getattr(error, "reason", None) or ""
        if reason in _MISMATCHES:
            cause = f"{file} is not the key of the first certificate in {cert_file}. Give a pair."
        elif reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            cause = f"the key or the signature of {cert_file} is too weak. Make a new certificate."
        else:
            cause = f"{file} holds no private key in PEM form. Set kafka_key_file to one that does."
        raise InvalidConfig(f"{setting}: {cause}") from None
    if mode & (stat.S_IROTH | stat.S_IWOTH):
        raise InvalidConfig(
            f"{setting}: {file} is open to every user of this machine. Run `chmod 600 {file}`, "
            "and replace the key if others may have read it."
        )


def _mode_of(setting: str, file: Path) -> int:
    """Raises unless the file can be read."""
    try:
        with file.open("rb") as opened:
            return os.fstat(opened.fileno()).st_mode
    except OSError as error:
        raise InvalidConfig(
            f"{setting}: cannot read {file}: {error.strerror}. Check the path and its permissions."
        ) from None
