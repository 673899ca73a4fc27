"""One real control plane with the chart, whose workloads run as processes under their service accounts."""

import json
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import pytest
import trustme

from simulator.live.binaries import Unavailable
from simulator.live.control_plane import control_plane
from simulator.live.installation import Installation
from testbed.scheduler_guard import keep_reserved_claims

pytest.register_assert_rewrite("tests.e2e.observing", "tests.e2e.visit")

from tests.e2e.visit import BATCH_SCHEDULER, Site, Visit  # noqa: E402
from tests.support.opener import Opener  # noqa: E402

# Not the default, so that nothing passes by naming that one.
NAMESPACE = "accelerators"
VALUES = {
    "settings": {"deviceApproval": {"mode": "Selector", "selector": {"matchLabels": {"approved": "true"}}}},
    "webhook": {"drainSeconds": 0},
}
ACCOUNTS = [
    f"system:serviceaccount:{NAMESPACE}:gpuplane-{part}" for part in ("controller", "webhook", "agent")
]
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "users": ACCOUNTS}],
}


@pytest.fixture(scope="session")
def client_authority():
    """The API server knows the holders of its certificates."""
    return trustme.CA()


@pytest.fixture(scope="session")
def site(tmp_path_factory, client_authority):
    folder = tmp_path_factory.mktemp("e2e")
    (folder / "audit.json").write_text(json.dumps(AUDIT_POLICY))
    client_authority.cert_pem.write_to_path(folder / "clients.crt")
    flags = "--audit-policy-file=audit.json", "--audit-log-path=audit.log", "--client-ca-file=clients.crt"
    with ExitStack() as stack:
        try:
            plane = stack.enter_context(control_plane(folder, flags=flags))
        except Unavailable as error:
            pytest.skip(str(error))
        installation = Installation(plane, values=VALUES, namespace=NAMESPACE)
        keep_reserved_claims(plane)
        plane.start_scheduler(profiles=[BATCH_SCHEDULER])
        plane.start_controller_manager()
        controller, webhook = installation.start_controller(), installation.start_webhook()
        webhook.wait_ready()
        installation.wait_admitting()
        yield Site(installation, controller, webhook, folder / "audit.log")


@pytest.fixture
def visit(site):
    """The test fails if the API server refused any of our processes meanwhile."""

    @asynccontextmanager
    async def open_visit():
        async with AsyncExitStack() as stack:
            visit = Visit(site, stack)
            await visit.begin()
            yield visit
            await visit.check_rights()

    return Opener(open_visit)
