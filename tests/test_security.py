import datetime
import ipaddress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tilerank.client import InvalidInput, Problem, Ranker
from tilerank.client.connection import Connection
from tilerank.server.options import Options

TOKEN = "s3cret-token"


def self_signed(folder, name):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(folder / f"{name}.crt"), str(folder / f"{name}.key")


def source(address, **options):
    with Ranker(address, timeout_s=5, **options) as ranker:
        return ranker.rank(Problem(64, 64, 64)).source


def test_tls_with_a_token_that_is_never_logged(start_server, tmp_path, caplog):
    cert, key = self_signed(tmp_path, "server")
    (tmp_path / "token").write_text(TOKEN + "\n")
    server = start_server("--tls-cert", cert, "--tls-key", key, "--token-file", tmp_path / "token")
    assert source(server.address, tls_ca=cert, token=TOKEN) == "server"
    assert source(server.address, tls_ca=cert, token=TOKEN + "x") == "local"
    assert source(server.address, tls_ca=cert) == "local"
    assert source(server.address, tls_ca=self_signed(tmp_path, "other")[0], token=TOKEN) == "local"
    assert "UNAUTHENTICATED" in caplog.text
    assert TOKEN not in server.log + caplog.text + repr(Options(token=TOKEN)) + repr(Connection(server.address, TOKEN))


def test_mutual_tls(start_server, tmp_path):
    (cert, key), client, stranger = (self_signed(tmp_path, name) for name in ("server", "client", "stranger"))
    server = start_server("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", client[0])
    assert source(server.address, tls_ca=cert, tls_cert=client[0], tls_key=client[1]) == "server"
    assert source(server.address, tls_ca=cert, tls_cert=stranger[0], tls_key=stranger[1]) == "local"
    assert source(server.address, tls_ca=cert) == "local"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "beyond loopback"),
        ({"tls_cert": "c", "tls_key": "k"}, "beyond loopback"),
        ({"token": TOKEN, "allow_unauthenticated": True}, "in clear"),
    ],
)
def test_settings_for_listening_beyond_loopback_need_authentication(options, cause):
    with pytest.raises(InvalidInput, match=cause):
        Options(listen="0.0.0.0:50051", **options)


def test_a_token_never_leaves_loopback_in_clear():
    # A Connection only describes a server. Nothing is dialled here.
    with pytest.raises(InvalidInput, match="in clear"):
        Connection("ranker.invalid:50051", TOKEN)
    assert Connection("tls://ranker.invalid:50051", TOKEN).metadata == (("authorization", f"Bearer {TOKEN}"),)


@pytest.mark.parametrize("token", ["", "two words", "line\nbreak"])
def test_a_malformed_token_is_refused(token):
    with pytest.raises(InvalidInput, match="token"):
        Options(token=token)
