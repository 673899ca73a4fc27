"""`gpuplane webhook`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplane.api import names
from gpuplane.api.selectors import DNS_SUBDOMAIN
from gpuplane.process import options
from gpuplane.process.options import Address, LogFormat, LogLevel, option
from gpuplane.process.signals import stoppable_at_once

if TYPE_CHECKING:
    from gpuplane.process.run import Process

EXAMPLES = """Examples:

gpuplane webhook --listen :9443 --cert-dir /certs --metrics-address :8080

gpuplane webhook --kubeconfig admin.conf --listen 127.0.0.1:9443 --cert-dir certs --log-format text
"""

app = typer.Typer()


def _parse_secret_name(text: str) -> str:
    if text and (len(text) > names.MAX_OBJECT_NAME or not re.fullmatch(DNS_SUBDOMAIN, text)):
        raise typer.BadParameter(f"{text!r} is not a Secret's name: use a-z, 0-9, '-' and '.'")
    return text


@app.command("webhook", epilog=EXAMPLES)
@stoppable_at_once()
def webhook(
    listen: Annotated[
        Address, option("--listen", "Serve TLS here.", metavar="HOST:PORT", parser=options.parse_address)
    ],
    cert_dir: Annotated[
        Path, option("--cert-dir", "Holds tls.crt and tls.key; changes are picked up.", metavar="DIR")
    ],
    certificate_secret: Annotated[
        str,
        option(
            "--certificate-secret",
            "Issue and renew the certificate in this Secret, and write it to --cert-dir.",
            metavar="NAME",
            parser=_parse_secret_name,
        ),
    ] = "",
    drain_seconds: Annotated[
        int, option("--drain-seconds", "Once told to stop, serve on this long, unready.", min=0, max=3600)
    ] = 0,
    kubeconfig: options.KubeconfigOption = None,
    namespace: options.NamespaceOption = names.SYSTEM_NAMESPACE,
    metrics_address: options.MetricsAddressOption = None,
    taint_key: options.TaintKeyOption = names.DEFAULT_TAINT_KEY,
    log_level: options.LogLevelOption = LogLevel.INFO,
    log_format: options.LogFormatOption = LogFormat.JSON,
) -> None:
    """Serve the admission webhooks. Every replica serves."""
    from gpuplane.admission.server import WebhookServer
    from gpuplane.admission.tls import ServingCertificate
    from gpuplane.admission.webhook import Webhook
    from gpuplane.process.run import STOP_SECONDS, run_process
    from gpuplane.process.status import StartError
    from gpuplane.tasks import TaskScope

    async def main(process: "Process") -> None:
        certificate = ServingCertificate(cert_dir)
        async with TaskScope() as scope:
            if certificate_secret:
                from gpuplane.certificates.keeper import keep_certificate

                scope.spawn(
                    keep_certificate(
                        process.client, namespace=namespace, secret=certificate_secret, cert_dir=cert_dir
                    )
                )
            elif problem := certificate.reload():
                raise StartError(problem)
            handlers = Webhook(client=process.client, taint_key=taint_key)
            await WebhookServer(handlers, certificate, process.status).run(listen, drain_seconds)

    run_process(
        main,
        kubeconfig=kubeconfig,
        metrics_address=metrics_address,
        log_level=log_level,
        log_format=log_format,
        stop_seconds=drain_seconds + STOP_SECONDS,
    )
