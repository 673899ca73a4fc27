"""The page in a real browser, opened from a file as its readers open it."""

import re
import shutil

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from simulator.html.page import render
from simulator.report import ExpectationResult, FaultResult, QueueWait

# One worker runs them all, so that they share a browser.
pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

# The default of five seconds is little on a busy machine.
expect.set_options(timeout=30_000)

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
SCENARIO = """
fleet: [{model: L4, nodes: 2}]
pools: [{name: constructor, gpus: 2}, {name: slow, namespace: lab, gpus: 1}, {name: team, count: 12, gpus: 1}]
workloads:
  - {pool: constructor, pods: 6, duration: 20}
  - {pool: slow, pods: 2, duration: 120}
  - {pool: slow, units: 9}
"""
MARKUP = """</script><!--<script>document.title = 'ran'</script><img src="x"> '"&amp; $data ü"""


@pytest.fixture(scope="module")
def report(recorded):
    return recorded(SCENARIO)


@pytest.fixture(scope="module")
def bare_report(recorded):
    """Nor has it what only a simulated API server can tell."""
    return replace(recorded("fleet: [{model: L4}]"), api={})


@pytest.fixture
def show(report, tab, tmp_path):
    """Opens a report. Whatever a test then does must cause no error, and no request."""
    file, unwanted = tmp_path / "report.html", []
    listeners = {
        "console": lambda message: unwanted.append(message.text),
        "pageerror": lambda error: unwanted.append(error.stack),
        "request": lambda request: request.url == file.as_uri() or unwanted.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def show(shown=report, *, width=1200, scheme="light"):
        file.write_bytes(render(shown))
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(file.as_uri())
        expect(tab.locator("canvas[style]")).to_be_attached()
        return tab

    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not unwanted


@pytest.fixture(scope="module")
def tab(report, bare_report):
    """After the runs, as Playwright keeps its own event loop running in this thread."""
    if not (browser := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip(f"none of {', '.join(BROWSERS)} is on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser, args=["--disable-gpu"]).new_page()


def column(page, section, place):
    return page.locator(f"{section} tbody td:nth-child({place})")


def test_it_opens_with_the_verdict_and_leads_from_the_longest_wait_to_its_pool(show):
    page = show()
    verdict = page.locator("#verdict")
    expect(verdict).to_contain_text("✓ OK")
    expect(verdict).to_contain_text("Not all: 1 denied")
    expect(verdict).to_contain_text("1 × requests 9 of gpu.deckhouse.io/slow")  # noqa: RUF001
    expect(column(page, "#verdict", 1)).to_have_text(["slow", "constructor"])
    expect(column(page, "#verdict", 2)).to_have_text(["2m", re.compile(r"^40(\.\d)?s$")])
    verdict.get_by_role("button", name="constructor").press("Enter")
    use = page.locator("#pools figure").first
    expect(use).to_contain_text("constructor: use against total")
    expect(use.locator(".legend b")).to_have_text(["2", "2"])
    page.keyboard.press("End")
    expect(use.locator(".legend b")).to_have_text(["2", "0"])


def test_jobs_that_all_ran_but_waited_past_a_limit_are_not_called_served(show, report):
    served = replace(report, pods=replace(report.pods, denied=0))
    expect(show(served).locator(".answer").first).to_have_text("Yes, after waits of up to 2m")
    served.set_expectations([ExpectationResult("pools.slow.queueWait.max", 60, 120, False, "seconds")])
    expect(show(served).locator(".answer").first).to_have_text("Not within the limits on waiting")


def test_a_wait_without_end_is_never_and_leads_and_what_was_skipped_is_said(show, report):
    stuck = replace(report.pools["constructor"], queue_wait=QueueWait(1, 1, 9, 9, 9, 9, ("p95", "max")))
    history = replace(report.history, notes=("jobs.yaml:1: skipped",))
    page = show(replace(report, pools=report.pools | {"constructor": stuck}, history=history))
    expect(column(page, "#verdict", 2)).to_have_text(["never", "2m"])
    expect(column(page, "#pools", 3).first).to_have_text("never")
    expect(page.locator("#verdict")).to_contain_text("jobs.yaml:1: skipped")


def test_pools_are_paged_sorted_and_searched(show):
    page = show()
    pools, names = page.locator("#pools"), column(page, "#pools", 1)
    expect(names).to_have_count(10)
    pools.get_by_role("button", name="Next").press("Enter")
    expect(pools.get_by_role("status")).to_have_text("11 to 14 of 14")
    pools.get_by_role("button", name="Total").press("Enter")
    expect(names.first).to_have_text("constructor")
    pools.get_by_label("Find pools").fill("LAB")
    expect(names).to_have_text(["slow"])
    pools.get_by_label("Find pools").fill("nothing")
    expect(pools.get_by_role("status")).to_have_text("No pools match")


def test_the_heat_map_names_the_gpu_under_the_pointer_or_the_keys(show):
    page = show()
    heat_map, tip = page.locator(".heatmap"), page.locator(".heatmap .tip")
    heat_map.hover(position={"x": 65, "y": 25})
    expect(tip).to_contain_text("node-00000, GPU 2 L4 at 0000:20:00.0 Assigned, pool slow busy")
    heat_map.press("End")
    expect(tip).to_contain_text("node-00001, GPU 7 L4 at 0000:2f:00.0 Ready, no pool never busy")
    page.get_by_label("Find a node").fill("team")
    expect(page.locator("#fleet .controls")).to_contain_text("12 of 16 GPUs")


def test_thousands_of_faults_lead_with_the_worst_and_zoom_every_chart(show, report):
    faults = [FaultResult("xid", f"gpu-{n}", n / 10, n / 10 + 5, n / 100) for n in range(3000)]
    failed = replace(report, faults=[*faults, FaultResult("nodeLoss", "node-00001", 100, 160, None)])
    failed.set_expectations([ExpectationResult("recovery", 60, None, False, "seconds")])
    page = show(failed)
    expect(page.locator(".banner")).to_have_text("✕ FAILED No violations; 1 of 1 expectation missed.")
    expect(page.locator("#verdict")).to_contain_text("No recovery from 1 fault")
    expect(column(page, "#faults", 5).first).to_have_text("node-00001")
    expect(column(page, "#faults", 5).nth(1)).to_have_text("gpu-2999")
    page.locator("#faults tbody button").first.click()
    expect(page.locator(".bar option:checked")).to_have_text("1m 25s to 2m 55s")
    page.locator("#api .plot").first.press("Home")
    expect(page.locator("#api .legend").first).to_contain_text("At 1m 25s")
    assert page.locator("*").count() < 2000


def test_a_drag_zooms_and_one_component_can_be_singled_out(show, report):
    page = show()
    writes = page.locator("#api figure").first
    plot = writes.locator(".plot")
    plot.drag_to(plot, source_position={"x": 5, "y": 90}, target_position={"x": 500, "y": 90})
    expect(page.locator(".bar option:checked")).to_contain_text("0s to ")
    page.get_by_label("Peak rates of").select_option("scheduler")
    peak = max(report.history.api["scheduler"]["writes"].values)
    expect(writes.locator(".legend li")).to_have_text(["Peak:", f"scheduler{peak:g}"])


def test_what_users_wrote_stays_text(show, report):
    page = show(
        replace(
            report,
            scenario=MARKUP,
            ok=False,
            violations=[MARKUP],
            denied_pods={MARKUP: 1},
            faults=[FaultResult("xid", MARKUP, 1, None, 1, MARKUP)],
            history=replace(report.history, description=MARKUP),
        )
    )
    assert page.title() == f"FAILED: {MARKUP}, seed {report.seed}"
    assert page.locator("body").inner_text().count(MARKUP) == 6
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_a_narrow_dark_screen_needs_no_sideways_scrolling(show, report):
    page = show(replace(report, faults=[FaultResult("xid", "node" * 30, 1, 9, 1)]), width=340, scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 25)")
    # The first GPU was busy for 20 to 40% of the time: the third of the dark theme's six shades.
    pixel = "[...document.querySelector('canvas').getContext('2d').getImageData(5, 20, 1, 1).data]"
    assert page.evaluate(pixel) == [0x2B, 0x5D, 0xA8, 0xFF]


def test_what_a_run_lacks_is_said_and_not_drawn(show, bare_report):
    text = show(bare_report).locator("main").inner_text()
    said = "No Pods were submitted", "no pools", "no faults", "No GPU was faulted", "A real API server"
    assert [phrase for phrase in said if phrase not in text] == []
    assert not any(word in text for word in ("NaN", "undefined", "null", "Infinity"))
