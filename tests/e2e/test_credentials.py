"""Each kind of credential, held against whom the real API server takes us for."""

import json
import sys
from base64 import b64encode

import pytest

from gpuplane.api.meta import Kind
from gpuplane.kube import credentials
from gpuplane.kube.errors import Unreachable

pytestmark = pytest.mark.real

REVIEW = Kind("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews", dict, namespaced=False)


async def who(access):
    async with access.connect() as client:
        return (await client.create(REVIEW, REVIEW.manifest("")))["status"]["userInfo"]["username"]


def plugin(folder, **status):
    version = "client.authentication.k8s.io/v1"
    output = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    (folder / "plugin").write_text(f"#!{sys.executable}\nprint({output!r})\n")
    (folder / "plugin").chmod(0o700)
    return {"exec": {"apiVersion": version, "command": "./plugin", "args": None, "env": None}}


async def test_each_kind_of_user_in_a_kubeconfig(visit, client_authority, tmp_path):
    leaf = client_authority.issue_cert("client.invalid", common_name="holder")
    certificate, key = leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes()
    token, account = await visit.token("default", visit.name), f"system:serviceaccount:{visit.name}:default"
    for name, content in {"c.crt": certificate, "c.key": key, "token": f"{token}\r\n".encode()}.items():
        (tmp_path / name).write_bytes(content)
    admin = json.loads(visit.plane.kubeconfig.read_text())["users"][0]["user"]

    def acting_as(user):
        return who(credentials.from_kubeconfig(visit.plane.write_kubeconfig(tmp_path / "config", user)))

    data = {
        "client-certificate-data": b64encode(certificate).decode(),
        "client-key-data": b64encode(key).decode(),
    }
    issued = {"clientCertificateData": certificate.decode(), "clientKeyData": key.decode()}
    assert await acting_as({"token": token}) == account
    assert await acting_as({"tokenFile": "token"}) == account
    assert await acting_as({"client-certificate": "c.crt", "client-key": "c.key"}) == "holder"
    assert await acting_as(data) == "holder"
    assert await acting_as(plugin(tmp_path, token=token)) == account
    assert await acting_as(plugin(tmp_path, **issued)) == "holder"
    assert await acting_as({**admin, "as": "someone"}) == "someone"


async def test_the_server_must_prove_its_name(site, client_authority, tmp_path):
    def reach(**cluster):
        config = json.loads(site.installation.plane.kubeconfig.read_text())
        config["clusters"][0]["cluster"] |= {key.replace("_", "-"): value for key, value in cluster.items()}
        (tmp_path / "config").write_text(json.dumps(config))
        return who(credentials.from_kubeconfig(tmp_path / "config"))

    stranger = b64encode(client_authority.cert_pem.bytes()).decode()
    assert await reach(tls_server_name="kubernetes.default.svc") == "admin"
    assert await reach(certificate_authority_data="", insecure_skip_tls_verify=True) == "admin"
    for wrong in ({"tls_server_name": "other.invalid"}, {"certificate_authority_data": stranger}):
        with pytest.raises(Unreachable, match="certificate verify failed"):
            await reach(**wrong)


async def test_a_pod_uses_its_service_account(visit, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(await visit.token("default", visit.name))
    visit.plane.authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", visit.plane.url.rpartition(":")[2])
    monkeypatch.setenv("KUBECONFIG", str(visit.plane.kubeconfig))
    assert await who(credentials.for_process(None)) == f"system:serviceaccount:{visit.name}:default"
