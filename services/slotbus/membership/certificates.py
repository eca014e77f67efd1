"""A hosted pool's certificate authority: makes its key, and issues certificates."""

import datetime
import ipaddress
import secrets
from collections.abc import Sequence
from typing import Self

from slotbus.local_kafka.errors import extra_missing

try:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
except ImportError:
    raise extra_missing("the cryptography package to make certificates") from None

_LIFETIME = datetime.timedelta(days=20 * 365)
# A machine whose clock is behind must be able to join a pool that is a minute old.
_BACKDATED = datetime.timedelta(days=2)


class Authority:
    def __init__(self, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
        self._key = key
        self._certificate = certificate

    @classmethod
    def create(cls) -> Self:
        key = _new_key()
        name = _name(f"Slotbus pool {secrets.token_hex(4)}")
        draft = (
            _draft(name, key, issuer=name)
            .not_valid_after(datetime.datetime.now(datetime.UTC) + _LIFETIME)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(signs_certificates=True), critical=True)
        )
        return cls(key, draft.sign(key, hashes.SHA256()))

    @classmethod
    def from_pem(cls, text: str) -> Self:
        """Raises ValueError unless `text` is what `to_pem` gave."""
        key = serialization.load_pem_private_key(text.encode(), password=None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("the key is of another kind")
        return cls(key, x509.load_pem_x509_certificate(text.encode()))

    def to_pem(self) -> str:
        return _key_pem(self._key) + self.certificate

    @property
    def certificate(self) -> str:
        return self._certificate.public_bytes(serialization.Encoding.PEM).decode()

    def issue(self, common_name: str, hosts: Sequence[str] = ()) -> str:
        """A new key and its whole chain, as PEM. With `hosts` it can also serve on those."""
        key = _new_key()
        own_key = self._key.public_key()
        purposes = [ExtendedKeyUsageOID.CLIENT_AUTH]
        draft = (
            _draft(_name(common_name), key, issuer=self._certificate.subject)
            .not_valid_after(self._certificate.not_valid_after_utc)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(signs_certificates=False), critical=True)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(own_key), False)
        )
        if hosts:
            purposes.append(ExtendedKeyUsageOID.SERVER_AUTH)
            names = x509.SubjectAlternativeName(map(_host_name, dict.fromkeys(hosts)))
            draft = draft.add_extension(names, critical=False)
        draft = draft.add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        signed = draft.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        return _key_pem(key) + signed.decode() + self.certificate


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _key_pem(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, issuer: x509.Name
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.datetime.now(datetime.UTC) - _BACKDATED)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
