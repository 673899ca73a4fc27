"""Makes and reads a serving certificate, with the authorities that the API server is to trust."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=90)
RENEW_BEFORE = timedelta(days=30)
# For an API server whose clock is behind ours.
BACKDATING = timedelta(hours=1)
# A Secret that something deletes over and over must not grow the bundle without end.
MAX_AUTHORITIES = 8

_PEM = serialization.Encoding.PEM


class Unusable(Exception):
    """The stored certificate cannot be served, for the reason given."""


class Credential(NamedTuple):
    certificate: x509.Certificate
    key_pem: bytes
    # The certificate's own comes first. The rest vouch for certificates that replicas may still serve.
    authorities: tuple[x509.Certificate, ...]

    @classmethod
    def read(cls, data: Mapping[str, bytes], dns_names: Sequence[str]) -> Self:
        """From a Secret's data. Raises `Unusable`."""
        try:
            certificate = x509.load_pem_x509_certificate(data["tls.crt"])
            key = serialization.load_pem_private_key(data["tls.key"], password=None)
            authorities = x509.load_pem_x509_certificates(data["ca.crt"])
            certificate.verify_directly_issued_by(authorities[0])
            named = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except KeyError as error:
            raise Unusable(f"it has no {error.args[0]}") from None
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.ExtensionNotFound):
            raise Unusable("it does not hold a server's certificate with its key and authority") from None
        if key.public_key() != certificate.public_key():
            raise Unusable("its key is not its certificate's")
        if not set(dns_names) <= set(named.get_values_for_type(x509.DNSName)):
            raise Unusable("its certificate is for another Service")
        return cls(certificate, data["tls.key"], tuple(authorities))

    @property
    def issuer(self) -> x509.Certificate:
        return self.authorities[0]

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    @property
    def bundle(self) -> bytes:
        return b"".join(authority.public_bytes(_PEM) for authority in self.authorities)

    def data(self) -> dict[str, bytes]:
        return {"tls.crt": self.certificate_pem, "tls.key": self.key_pem, "ca.crt": self.bundle}

    def is_fresh(self, now: datetime) -> bool:
        return all(
            each.not_valid_before_utc <= now < each.not_valid_after_utc - RENEW_BEFORE
            for each in (self.certificate, self.issuer)
        )


def authorities_in(bundle: bytes) -> list[x509.Certificate]:
    with suppress(ValueError):
        return x509.load_pem_x509_certificates(bundle)
    return []


def issue(
    dns_names: Sequence[str], now: datetime, *, still_trusted: Iterable[x509.Certificate]
) -> Credential:
    """A certificate under a new authority, whose key is thrown away: it can never sign another."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    # A name of its own, so that no verifier takes one authority of a bundle for another.
    authority_name = _name(f"gpuplane webhook CA {x509.random_serial_number():x}"[:36])

    def draft(subject: x509.Name, public: ec.EllipticCurvePublicKey, *, ca: bool) -> x509.CertificateBuilder:
        usage = x509.KeyUsage(
            digital_signature=not ca,
            key_cert_sign=ca,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(authority_name)
            .public_key(public)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - BACKDATING)
            .not_valid_after(now + LIFETIME)
            .add_extension(x509.BasicConstraints(ca=ca, path_length=0 if ca else None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(signer, critical=False)
        )

    authority = draft(authority_name, authority_key.public_key(), ca=True).sign(
        authority_key, hashes.SHA256()
    )
    certificate = (
        draft(_name(dns_names[0]), key.public_key(), ca=False)
        .add_extension(x509.SubjectAlternativeName(map(x509.DNSName, dns_names)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(authority_key, hashes.SHA256())
    )
    key_pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    earlier = dict.fromkeys(each for each in still_trusted if now < each.not_valid_after_utc)
    return Credential(certificate, key_pem, (authority, *earlier)[:MAX_AUTHORITIES])


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
