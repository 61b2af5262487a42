"""A hub and an index of engines behind a company's own certificate authority."""

import os
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fireside.cli.terminal.reporters import SetupReporter
from fireside.runtime.core import system
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import index
from fireside.runtime.install.context import BuildContext
from tests.conftest import fireside
from tests.support.hub import Hub
from tests.support.indexes import WHEEL, Indexes, make_wheel
from tests.support.scripted import scripted_model


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    """A PEM file with a self-signed certificate for the loopback address, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=Company")
    day, addresses = timedelta(days=1), [x509.IPAddress(ip_address("127.0.0.1"))]
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(addresses), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path = tmp_path / "company.pem"
    path.write_bytes(
        signed.public_bytes(pem) + key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    )
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(variable, raising=False)
    return path


def with_tls(server, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = server.url.replace("http:", "https:")
    return server


@pytest.mark.parametrize("untrusted", ["hub", "storage"])
def test_a_pull_names_the_variable_at_once_and_obeys_it(
    hub, certificate, tmp_path, monkeypatch, untrusted
):
    with with_tls(Hub(), certificate) as secure:
        model = scripted_model(tmp_path / "m.gguf", "Hi").read_bytes()
        hub.repos["a/m"] = secure.repos["a/m"] = {"m-Q8_0.gguf": model}
        if untrusted == "hub":
            monkeypatch.setenv("HF_ENDPOINT", secure.url)
        else:
            hub.storage = secure
        refused = fireside("pull", "a/m")
        assert refused.returncode == 1 and "trying again" not in refused.stderr
        assert "127.0.0.1 is not trusted" in refused.stderr and "SSL_CERT_FILE" in refused.stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert fireside("pull", "a/m").returncode == 0


@pytest.fixture
def secure_index(home, certificate, monkeypatch):
    with with_tls(Indexes(), certificate) as indexes:
        indexes.wheels["cpu"] = {WHEEL: make_wheel({})}
        monkeypatch.setenv("FIRESIDE_ENGINE_INDEX", indexes.url)
        yield indexes


def test_set_up_names_the_variable_and_obeys_it(secure_index, certificate, monkeypatch):
    with pytest.raises(index.IndexUnreachable, match=r"is not trusted .*set SSL_CERT_FILE"):
        index.find_wheel("cpu")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert index.find_wheel("cpu").size_bytes


@pytest.mark.skipif(not system.IS_LINUX, reason="elsewhere, the system's store is no file")
def test_the_systems_certificates_are_trusted(secure_index, certificate, monkeypatch):
    paths = ssl.get_default_verify_paths()._replace(openssl_cafile=str(certificate))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    assert index.find_wheel("cpu").size_bytes


@pytest.mark.posix("Wine cannot check a certificate against pip's own bundle")
def test_pips_refusal_is_not_taken_for_a_missing_package(secure_index, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    with (context := BuildContext(SetupReporter())).lock(), pytest.raises(EngineError) as failure:
        options = ["--index-url", secure_index.url, "--dest", context.scratch]
        context.pip("download", *options, "cuda-toolkit", on_line=lambda _: None)
    assert "SSL_CERT_FILE" in failure.value.hint
