"""The Ed25519 key that signs records, plans and authorisations. It never leaves the state folder."""

import base64
import hashlib
import os
import re
from contextlib import suppress

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from executor.model.errors import EvidenceError, InputError
from executor.util.files import Sync, write_atomically

_PRIVATE = re.compile(rb"executor-key-1 ([0-9a-f]{64})\s*")
_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----([A-Za-z0-9+/=\s]+)-----END PUBLIC KEY-----")
# What RFC 8410 puts before the 32 bytes. cryptography's own PEM module would double the time to import.
_DER_PREFIX = bytes.fromhex("302a300506032b6570032100")


class PublicKey:
    """The key that checks signatures."""

    def __init__(self, raw: bytes) -> None:
        self._raw = raw
        self._key = Ed25519PublicKey.from_public_bytes(raw)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "PublicKey":
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                match = _PEM.search(file.read(1 << 16))
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
        with suppress(ValueError):
            if match and (der := base64.b64decode(match[1])).startswith(_DER_PREFIX):
                return cls(der.removeprefix(_DER_PREFIX))
        raise InputError(f"{path}: is not an Ed25519 public key in PEM. `executor evidence key` prints one.")

    @property
    def pem(self) -> str:
        body = base64.b64encode(_DER_PREFIX + self._raw).decode()
        return f"-----BEGIN PUBLIC KEY-----\n{body}\n-----END PUBLIC KEY-----\n"

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._raw).hexdigest()

    def signed(self, message: bytes, signature: str) -> bool:
        try:
            self._key.verify(bytes.fromhex(signature), message)
        except (InvalidSignature, ValueError):
            return False
        return True


class SigningKey:
    def __init__(self, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.public = PublicKey(self._key.public_key().public_bytes_raw())

    @classmethod
    def open(cls, path: str) -> "SigningKey":
        """Makes the key on first use. The caller holds the store's lock."""
        if not os.path.exists(path):
            write_atomically(path, b"executor-key-1 %s\n" % os.urandom(32).hex().encode(), sync=Sync.CONTENT)
        with open(path, "rb") as file:
            match = _PRIVATE.fullmatch(file.read(4096))
        if match is None:
            raise EvidenceError(f"the signing key {path} is damaged. Restore it, or move its folder aside.")
        return cls(bytes.fromhex(match[1].decode()))

    def sign(self, message: bytes) -> str:
        return self._key.sign(message).hex()
