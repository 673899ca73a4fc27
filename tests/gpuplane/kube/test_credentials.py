"""Reading credentials. tests/e2e holds them against a real API server."""

import json
import os
import sys
import textwrap
from base64 import b64encode

import pytest
import trustme

from gpuplane.kube import credentials
from gpuplane.kube.credentials import for_process, from_kubeconfig, like_kubectl
from gpuplane.kube.errors import Unreachable
from gpuplane.kube.identity import CredentialsError

AUTHORITY = trustme.CA()
PEM = AUTHORITY.cert_pem.bytes()
ENCODED = b64encode(PEM).decode()
SERVER = "https://cluster.invalid:6443"
VERSION = "client.authentication.k8s.io/v1"


def text(user="{token: s3cret}", cluster="", server=SERVER, name="lab"):
    return (
        f"current-context: {name}\n"
        f"contexts: [{{name: {name}, context: {{cluster: {name}, user: {name}}}}}]\n"
        f"users: [{{name: {name}, user: {user}}}]\n"
        f"clusters:\n- name: {name}\n  cluster:\n    server: {server}\n    {cluster}\n"
    )


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(autouse=True)
def nobodys_credentials(monkeypatch, tmp_path):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path / "account")


@pytest.fixture
def write(tmp_path):
    def write(content, name="config"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


WRAPPED = "\n      ".join(textwrap.wrap(ENCODED, 76))
SPELLINGS = {
    "Windows": text().replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": text().encode("utf-16"),
    "keys with no value": text("{token: s3cret, tokenFile: null, exec: null, as: }", "proxy-url:"),
    "wrapped base64": text(cluster=f"certificate-authority-data: |\n      {WRAPPED}"),
    "an empty second document": f"---\n{text()}---\n",
    "unknown keys": text(cluster="disable-compression: true") + "preferences: {}\n",
    "damage in an entry that is not used": text()
    + "- {name: b, cluster: {certificate-authority-data: '!'}}\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_mean_the_same(write, spelling):
    access = from_kubeconfig(write(SPELLINGS[spelling]))
    assert (access.server, access.headers()) == (SERVER, bearer("s3cret"))


DAMAGE = {
    "empty": ("", "no current-context"),
    "a list": ("- a", "is not a kubeconfig"),
    "binary": (b"\x00\xff\x80", "is not a kubeconfig"),
    "cut short": (text("{token: s3cret")[:120], r"config:\d+ is not valid YAML"),
    "nested": ("[" * 3000, "nested too deeply"),
    "huge": (b"#" * (9 << 20), "larger than 8 MiB"),
    "two in one file": (f"{text()}---\n{text()}", "more than one YAML document"),
    "a number for a token": (text("{token: 0123}"), r"Expected `str`, got `int` - at .*user\.token"),
    "unknown context": (text().replace("context: lab", "context: other"), "no context 'other'; it has: lab"),
    "unknown user": (text().replace("user: lab", "user: other"), "no user 'other'"),
    "no scheme": (text(server="cluster.invalid:6443"), "not an http"),
    "bad port": (text(server="https://cluster.invalid:port"), "not an http"),
    "a space in the server": (text(server="https://cluster .invalid"), "not an http"),
    "a password in the server": (text(server="https://me:s3cret@cluster.invalid"), "user name or a password"),
    "socks": (text(cluster="proxy-url: socks5://me:s3cret@proxy.invalid"), "proxy-url"),
    "redacted": (text(cluster="certificate-authority-data: DATA+OMITTED"), "kubectl config view --raw"),
    "not base64": (text(cluster="certificate-authority-data: '!'"), "certificate-authority-data"),
    "no certificate": (text(cluster="certificate-authority-data: YQ=="), "authority is unusable"),
    "no such authority": (text(cluster="certificate-authority: gone.crt"), "gone.crt: No such file"),
    "an empty authority": (text(cluster="certificate-authority: empty"), "empty.* is empty"),
    "an authority and no check": (
        text(cluster=f"certificate-authority-data: {ENCODED}\n    insecure-skip-tls-verify: true"),
        "remove one",
    ),
    "no key": (text(f"{{client-certificate-data: {ENCODED}}}"), "or its key is unusable"),
    "no such token": (text("{tokenFile: gone}"), "gone: No such file"),
    "an impossible path": (text('{tokenFile: "a\\0"}'), "null byte"),
    "an empty token file": (text("{tokenFile: empty}"), "one line of ASCII"),
    "two lines of token": (text('{token: "s3cret\\nb"}'), "one line of ASCII"),
    "two lines of name": (text('{as: "a\\nb"}'), "one line"),
    "a provider": (text("{auth-provider: {name: oidc}}"), "not supported"),
    "no such plugin": (
        text(f"{{exec: {{apiVersion: {VERSION}, command: ./gone}}}}"),
        "gone failed.*No such file",
    ),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named_with_its_file_and_no_secret(write, case):
    content, cause = DAMAGE[case]
    write("", "empty")
    path = write(content)
    with pytest.raises(CredentialsError, match=cause) as error:
        from_kubeconfig(path)
    assert str(path) in str(error.value) and "s3cret" not in str(error.value)


def test_no_token_leaves_the_machine_in_the_clear(write):
    assert from_kubeconfig(write(text(server="http://api.invalid:8001"))).headers() == {}
    assert "Authorization" in from_kubeconfig(write(text(server="http://127.0.0.1:8001"))).headers()


def test_of_merged_files_the_first_wins_and_each_keeps_its_own_folder(write, monkeypatch, tmp_path):
    write("first", "a/token")
    write(PEM, "b/ca.crt")
    first = write("users: [{name: lab, user: {tokenFile: token}}]", "a/config")
    second = write(text(cluster="certificate-authority: ca.crt"), "b/config")
    third = write(text(name="other", server="https://other.invalid"), "c/config")
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, [first, "", tmp_path / "gone", second, third])))
    access = like_kubectl(None)
    assert (access.server, access.headers(), len(access.tls.get_ca_certs())) == (SERVER, bearer("first"), 1)
    assert like_kubectl(None, "other").server == like_kubectl(third).server == "https://other.invalid"


def test_a_command_looks_at_home_and_a_server_does_not(write):
    with pytest.raises(CredentialsError, match=r"no kubeconfig at .*\.kube/config"):
        like_kubectl(None)
    write(text(), ".kube/config")
    assert like_kubectl(None).server == SERVER
    with pytest.raises(CredentialsError, match="this is not a Pod"):
        for_process(None)


def test_in_a_pod_what_is_missing_is_named(write, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    with pytest.raises(CredentialsError, match="account/token: No such file"):
        for_process(None)
    write("mounted", "account/token")
    with pytest.raises(CredentialsError, match=r"account/ca\.crt"):
        for_process(None)
    write(PEM, "account/ca.crt")
    for access in (for_process(None), like_kubectl(None)):
        assert (access.server, access.headers()) == ("https://[::1]:443", bearer("mounted"))


def test_a_token_file_is_followed_through_a_gap(write):
    token = write("first\n", "token")
    headers = from_kubeconfig(write(text("{tokenFile: token}"))).headers
    token.write_text("")
    assert headers() == bearer("first")
    token.unlink()
    assert headers() == bearer("first")
    token.symlink_to(write("other\n", "..data/token"))
    assert headers() == bearer("other")


@pytest.fixture
def plugin(write):
    """It prints the file `output`, and notes what it was told."""
    script = (
        "import os; open('told', 'w').write(os.environ['KUBERNETES_EXEC_INFO']); print(open('output').read())"
    )
    config = {
        "apiVersion": VERSION,
        "command": sys.executable,
        "args": ["-c", script],
        "provideClusterInfo": True,
    }

    def answer(**status):
        write(json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": status}), "output")
        return write(text(json.dumps({"exec": config})))

    return answer


def test_a_plugin_runs_again_only_as_its_token_expires(plugin, tmp_path):
    headers = from_kubeconfig(plugin(token="old", expirationTimestamp="2020-01-01T00:00:00Z")).headers
    assert json.loads((tmp_path / "told").read_text())["spec"]["cluster"] == {"server": SERVER}
    (tmp_path / "output").unlink()
    with pytest.raises(Unreachable, match="credential plugin"):
        headers()
    plugin(token="new", expirationTimestamp="2999-01-01T00:00:00.123456789Z")
    assert headers() == bearer("new")
    plugin(token="unasked")
    assert headers() == bearer("new")


@pytest.mark.parametrize("status", [{}, {"token": 7}, {"token": "s3cret", "expirationTimestamp": "soon"}])
def test_a_plugins_bad_answer_is_named(plugin, status):
    with pytest.raises(CredentialsError, match="credential plugin") as error:
        from_kubeconfig(plugin(**status))
    assert "s3cret" not in str(error.value)
