"""What follows from a secret that only the client holds. The hub stores its digest, and what it has encrypted."""

import base64
import hashlib
import hmac

from cryptography.fernet import Fernet


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def derived(secret: str, purpose: str) -> str:
    """Reveals neither the secret nor what it gives for another purpose."""
    return hmac.new(secret.encode(), purpose.encode(), "sha256").hexdigest()


def encrypted(refresh_token: str, secret: str) -> bytes | None:
    """So that the database and its backups give nobody access to the provider."""
    return _cipher(secret).encrypt(refresh_token.encode()) if refresh_token else None


def decrypted(stored: bytes, secret: str) -> str:
    return _cipher(secret).decrypt(stored).decode()


def _cipher(secret: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(bytes.fromhex(derived(secret, "refresh token"))))
