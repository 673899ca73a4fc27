"""Reads kubeconfig files, down to the cluster and the user of one context."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from gpuplane.kube.identity import ClientCertificate, CredentialsError, ExecPlugin, TokenFile, bearer

MAX_BYTES = 8 << 20

T = TypeVar("T")
Headers = Callable[[], Mapping[str, str]]


class _Entry(msgspec.Struct, rename="kebab", omit_defaults=True, dict=True):
    """Paths in an entry are relative to the file that it came from."""

    def belongs_to(self, file: Path) -> None:
        self._file = file

    def _path(self, name: str) -> Path:
        return self._file.absolute().parent / name

    def _content(self, data: bytes, name: str) -> bytes:
        try:
            return data or (self._path(name).read_bytes() if name else b"")
        except (OSError, ValueError) as error:
            raise CredentialsError(
                f"{self._file} names {name}: {getattr(error, 'strerror', error)}"
            ) from None


class Cluster(_Entry):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: Any = None

    def authority(self) -> bytes:
        return self._content(self.certificate_authority_data, self.certificate_authority)


class User(_Entry):
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: bytes = b""
    client_key: str = ""
    client_key_data: bytes = b""
    exec: dict[str, Any] | None = None
    impersonate: str = msgspec.field(default="", name="as")
    # Read only to be refused: passing over them would act as someone else than the file says.
    as_groups: Any = None
    as_user_extra: Any = None
    auth_provider: Any = None
    username: Any = None

    def authenticate(self, cluster: Cluster) -> tuple[Headers, ClientCertificate | None]:
        if self.as_groups or self.as_user_extra or self.auth_provider or self.username:
            raise CredentialsError(
                f"{self._file}: as-groups, as-user-extra, auth-provider and username are not supported; "
                "use a token, a client certificate or an exec plugin"
            )
        certificate = None
        if pem := self._content(self.client_certificate_data, self.client_certificate):
            certificate = ClientCertificate(pem, self._content(self.client_key_data, self.client_key))
        token: Headers = dict
        if self.token_file:
            token = TokenFile(self._path(self.token_file)).headers
        elif self.token:
            token = bearer(self.token.strip()).copy
        elif self.exec:
            plugin = ExecPlugin(self.exec, msgspec.to_builtins(cluster), self._path(""))
            token, certificate = plugin.headers, certificate or plugin.certificate
        if self.impersonate:
            return lambda: {**token(), "Impersonate-User": self.impersonate}, certificate
        return token, certificate


class _Context(msgspec.Struct):
    cluster: str = ""
    user: str = ""


class _Named(msgspec.Struct):
    name: str
    cluster: Cluster = msgspec.field(default_factory=Cluster)
    user: User = msgspec.field(default_factory=User)
    context: _Context = msgspec.field(default_factory=_Context)


class _Config(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    contexts: list[_Named] | None = None
    clusters: list[_Named] | None = None
    users: list[_Named] | None = None


def read_kubeconfig(files: Sequence[Path], context: str | None) -> tuple[Cluster, User]:
    """Of several files, the first to give a name or a current context wins, as with kubectl."""
    configs = [_parse(file) for file in reversed(files)]
    source = ", ".join(map(str, files))

    def pick(what: str, name: str, entries: dict[str, T]) -> T:
        if name not in entries:
            raise CredentialsError(f"{source} has no {what} {name!r}; it has: {', '.join(entries) or 'none'}")
        return entries[name]

    context = context or next((c.current_context for c in reversed(configs) if c.current_context), None)
    if not context:
        raise CredentialsError(f"{source} has no current-context; set one with kubectl config use-context")
    chosen = pick("context", context, {e.name: e.context for c in configs for e in c.contexts or ()})
    cluster = pick("cluster", chosen.cluster, {e.name: e.cluster for c in configs for e in c.clusters or ()})
    if not _is_http(cluster.server):
        raise CredentialsError(f"{source}: the server {cluster.server!r} is not an http(s) URL")
    if cluster.proxy_url and not _is_http(cluster.proxy_url):
        raise CredentialsError(f"{source}: proxy-url must be an http(s) URL")
    if not chosen.user:
        return cluster, User()
    return cluster, pick("user", chosen.user, {e.name: e.user for c in configs for e in c.users or ()})


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _parse(file: Path) -> _Config:
    import yaml  # A process in a Pod never needs it.

    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise CredentialsError(f"{file} is larger than {MAX_BYTES >> 20} MiB, and so no kubeconfig")
        config = msgspec.convert(yaml.safe_load(content) or {}, _Config)
    except OSError as error:
        raise CredentialsError(f"the kubeconfig {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # Not its own text, which quotes the line, and with it perhaps a token.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise CredentialsError(f"{file}:{line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, msgspec.ValidationError) as error:
        raise CredentialsError(f"{file} is not a kubeconfig: {error}") from None
    except RecursionError:
        raise CredentialsError(f"{file} is not a kubeconfig: it is nested too deeply") from None
    for named in (*(config.clusters or ()), *(config.users or ())):
        named.cluster.belongs_to(file)
        named.user.belongs_to(file)
    return config
