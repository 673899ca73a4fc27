import json
import re
import subprocess

import pytest
import yaml

from testbed.node.debian import unpacked
from tests.deploy.chart import CHART, EVERYTHING, ROOT, or_skip

ALERTS = CHART / "files/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]

EXPIRY = 'gpuplane_webhook_certificate_expiry_timestamp_seconds{pod="w"}'
# A series has a sample a minute: "5" stays at 5, and "0+5" grows by 5.
WELL = {
    'gpuplane_leader{pod="a"}': "1",
    'gpuplane_leader{pod="b"}': "0",
    'gpuplane_cache_synced{pod="a"}': "1",
    'gpuplane_reconciles_total{controller="usage",result="success"}': "0+10",
    'gpuplane_reconciles_total{controller="usage",result="failure"}': "0+1",
    'gpuplane_api_requests_total{job="j",code="200"}': "0+10",
    'gpuplane_api_requests_total{job="j",code="409"}': "0+10",
    'gpuplane_admission_review_seconds_bucket{path="/p",le="0.5"}': "0+10",
    'gpuplane_admission_review_seconds_bucket{path="/p",le="5"}': "0+10",
    'gpuplane_admission_review_seconds_bucket{path="/p",le="+Inf"}': "0+10",
    EXPIRY: str(30 * 86400),
    'up{job="gpuplane-agent",node="n"}': "1",
    'up{job="other"}': "0",
    'gpuplane_agent_driver_ready{node="n"}': "1",
    'gpuplane_agent_toolkit_ready{node="n"}': "1",
    'gpuplane_pool_faulted_devices{pool="p"}': "0",
    'gpuplane_pool_configured{pool="p"}': "1",
    'gpuplane_devices{state="PendingAssignment"}': "0",
    'gpuplane_devices{state="Ready"}': "4",
    'up{job="gpuplane-csi-node",node="n"}': "1",
    "gpuplane_csi_group_size_bytes": "1000",
    "gpuplane_csi_group_free_bytes": "100",
    'gpuplane_csi_starved_volumes{node="n"}': "0",
}
# The one series that changes, or with None goes, and the one alert that must then fire.
TROUBLES = [
    ('gpuplane_leader{pod="a"}', "0", "GpuplaneNoLeader"),
    ('gpuplane_cache_synced{pod="a"}', "0", "GpuplaneCacheNotSynced"),
    ('gpuplane_reconciles_total{controller="usage",result="failure"}', "0+20", "GpuplaneReconcilesFailing"),
    ('gpuplane_api_requests_total{job="j",code="403"}', "0+10", "GpuplaneApiRequestsFailing"),
    ('gpuplane_api_requests_total{job="j",code="0"}', "0+10", "GpuplaneApiRequestsFailing"),
    (EXPIRY, None, "GpuplaneWebhookDown"),
    (EXPIRY, str(13 * 86400), "GpuplaneCertificateExpiring"),
    ('gpuplane_admission_review_seconds_bucket{path="/p",le="0.5"}', "0+5", "GpuplaneWebhookSlow"),
    ('up{job="gpuplane-agent",node="n"}', "0", "GpuplaneAgentDown"),
    ('gpuplane_agent_driver_ready{node="n"}', "0", "GpuplaneNodeNotReady"),
    ('gpuplane_agent_toolkit_ready{node="n"}', "0", "GpuplaneNodeNotReady"),
    ('gpuplane_pool_faulted_devices{pool="p"}', "1", "GpuplanePoolDegraded"),
    ('gpuplane_pool_configured{pool="p"}', "0", "GpuplanePoolNotConfigured"),
    ('gpuplane_devices{state="PendingAssignment"}', "2", "GpuplaneAssignmentsPending"),
    ('up{job="gpuplane-csi-node",node="n"}', "0", "GpuplaneStorageDriverDown"),
    ('up{job="gpuplane-csi-controller",node="n"}', "0", "GpuplaneStorageDriverDown"),
    ("gpuplane_csi_group_free_bytes", "99", "GpuplaneStorageLow"),
    ('gpuplane_csi_starved_volumes{node="n"}', "1", "GpuplaneVolumeStarved"),
]


@pytest.fixture
def promtool(tmp_path):
    # From Debian: conda-forge's prometheus comes without it.
    program = or_skip(unpacked, ["promtool"]) / "usr/bin/promtool"

    def run(action, document):
        (tmp_path / "input.yaml").write_text(yaml.safe_dump(document))
        done = subprocess.run(
            [program, action, "rules", tmp_path / "input.yaml"], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def case(series, alert):
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    return {
        "interval": "1m",
        "input_series": [
            {"series": name, "values": f"{values if '+' in values else values + '+0'}x70"}
            for name, values in series.items()
            if values
        ],
        "promql_expr_test": [
            {"expr": firing, "eval_time": "4m", "exp_samples": []},
            {"expr": firing, "eval_time": "65m", "exp_samples": expected},
        ],
    }


def test_each_trouble_that_lasts_fires_its_own_alert_and_no_other(promtool):
    assert {alert for *_, alert in TROUBLES} == set(RULES)
    cases = [case(WELL, None), *(case(WELL | {name: values}, alert) for name, values, alert in TROUBLES)]
    promtool("test", {"rule_files": [str(ALERTS)], "tests": cases})


def test_the_dashboards_queries_parse(promtool):
    rules = [{"record": f"q{n}", "expr": q.replace("$__rate_interval", "5m")} for n, q in enumerate(QUERIES)]
    promtool("check", {"groups": [{"name": "dashboard", "rules": rules}]})


def test_the_chart_ships_both_files_unchanged(helm):
    objects = helm.objects(EVERYTHING)
    assert objects["PrometheusRule", "gpuplane"]["spec"] == yaml.safe_load(ALERTS.read_text())
    assert json.loads(objects["ConfigMap", "gpuplane-dashboard"]["data"]["gpuplane.json"]) == DASHBOARD


def test_every_metric_that_they_name_is_in_the_code():
    source = "".join(path.read_text() for top in ("gpuplane", "agent") for path in (ROOT / top).rglob("*.py"))
    named = re.findall(r"gpuplane_\w+", json.dumps([DASHBOARD, RULES]))
    families = {re.sub("_(total|bucket)$", "", name) for name in named}
    assert families and families <= set(re.findall(r'"(gpuplane_\w+?)(?:_total)?"', source))


def test_every_alert_is_documented_with_its_severity():
    rows = re.findall(
        r"^\| `(Gpuplane\w+)` \| (\w+)", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE
    )
    assert dict(rows) == {name: rule["labels"]["severity"] for name, rule in RULES.items()}
