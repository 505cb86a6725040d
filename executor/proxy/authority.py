"""The certificate authority that a sandbox trusts. Its key lives in memory, and ends with the proxy."""

import datetime
import os
import ssl
import tempfile
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from executor.proxy.addresses import literal

_PEM = serialization.Encoding.PEM
_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "executor proxy")])
_LEAF_NAME = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "executor")])
_DAY = datetime.timedelta(days=1)


def _usage(signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        True, False, False, False, False, signs_certificates, signs_certificates, False, False
    )


class CertificateAuthority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())
        self.certificate = self._signed(self._draft(_NAME, self._key, is_authority=True))
        self.context_for = lru_cache(maxsize=256)(self._context_for)

    def _draft(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, is_authority: bool
    ) -> x509.CertificateBuilder:
        """With every extension that strict verification, the default since Python 3.13, asks for."""
        now = datetime.datetime.now(datetime.UTC)
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(_NAME)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _DAY)
            .not_valid_after(now + 365 * _DAY)
            .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
            .add_extension(_usage(is_authority), True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )

    def _signed(self, draft: x509.CertificateBuilder) -> bytes:
        return draft.sign(self._key, hashes.SHA256()).public_bytes(_PEM)

    def _context_for(self, *hosts: str) -> ssl.SSLContext:
        names = [x509.IPAddress(address) if (address := literal(h)) else x509.DNSName(h) for h in hosts]
        leaf = self._signed(
            self._draft(_LEAF_NAME, self._leaf_key, is_authority=False)
            .add_extension(x509.SubjectAlternativeName(names), False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        )
        # The ssl module loads a key only from a file, so that file is encrypted.
        password = os.urandom(24).hex().encode()
        key = self._leaf_key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.num_tickets = 0
        with tempfile.NamedTemporaryFile() as file:
            file.write(leaf + key)
            file.flush()
            context.load_cert_chain(file.name, password=password)
        return context
