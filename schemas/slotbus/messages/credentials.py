"""Secrets and tenant keys are stored only as these hashes."""

import hashlib


def hash_secret(request_id: str, secret: str) -> bytes:
    """Salted with the id, so that the ledger does not show which requests share a secret."""
    return hashlib.blake2b(f"{request_id}\0{secret}".encode(), digest_size=16).digest()


def hash_tenant_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
