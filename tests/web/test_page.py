"""The status page of the real daemon, in Chromium."""

import json
import signal
import time
from urllib.parse import urlencode

import numpy as np
import pytest
from paho.mqtt import publish
from playwright.sync_api import expect

import calibd
from calibd.messages.scans import build_scan_messages
from calibd.sim import thz
from calibd.sim.instrument import make_secondary
from calibd.web.page import TREND_POINTS
from tests.support import browser as chromium
from tests.support.processes import TIMEOUT_S, wait_until

browser, page = chromium.browser, chromium.page
expect.set_options(timeout=TIMEOUT_S * 1000)
MARKUP = '<img src=x onerror="alert(1)"> & "é"'


@pytest.fixture
def normal_scans(line):
    """Scans well within their limits."""
    prediction = line.model.predict(line.scans)
    return line.scans[(prediction.status_code == 0) & (prediction.q < 0.7)]


def publish_scans(daemon, messages, instrument="line1"):
    """Publish `messages` (dicts or arrays of values), and wait until they are stored."""

    def count_stored():
        return daemon.get_metric("calibd_scans_total", instrument=instrument)

    expected_count = count_stored() + len(messages)
    payloads = [json.dumps(message, default=np.ndarray.tolist) for message in messages]
    topic = f"calibd/{instrument}/scan"
    publish.multiple([(topic, payload, 1) for payload in payloads], "127.0.0.1", daemon.port)
    wait_until(lambda: count_stored() == expected_count, "the scans")


def get_page_url(daemon):
    return f"http://127.0.0.1:{daemon.http_port}/"


def fetch_detail(daemon, **query):
    return json.loads(daemon.get(f"/state.json?{urlencode({'instrument': 'line1'} | query)}")[1])[
        "detail"
    ]


def get_points(shape):
    """Return the vertices of an SVG shape, shape (n_points, 2), with y upward."""
    pairs = [pair.split(",") for pair in shape.get_attribute("points").split()]
    return np.array(pairs, dtype=float) * [1, -1]


def test_page_shows_the_value_its_trend_and_gaps(daemon, line, normal_scans, page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(get_page_url(daemon.start()))
    expect(page.locator("#trend")).to_have_text("No scan yet.")

    publish_scans(
        daemon, [*normal_scans[:20], {"id": MARKUP, "values": [1, 2]}, *normal_scans[20:30]]
    )
    expect(page.locator("#trend-note")).to_contain_text("31 scans")
    expect(page.locator("#status")).to_have_text("Normal")
    expected = line.model.predict(normal_scans[:30])
    half_width = expected["moisture_high"][-1] - expected["moisture"][-1]
    reading = page.locator("#readings div", has_text="moisture")
    assert float(reading.locator("b").inner_text()) == pytest.approx(
        expected["moisture"][-1], abs=half_width / 10
    )
    assert float(reading.locator("small").inner_text().strip("± ")) == pytest.approx(
        half_width, rel=0.1
    )

    chart = page.get_by_role("img", name="moisture")
    before, after = map(get_points, chart.locator(".curve").all())
    assert (len(before), len(after)) == (20, 10)
    scale = np.polyfit(expected["moisture"], np.r_[before, after][:, 1], 1)
    assert scale[0] > 0
    edges = np.r_[expected["moisture_high"][:20], expected["moisture_low"][19::-1]]
    band = get_points(chart.locator(".band").first)
    np.testing.assert_allclose(before[:, 1], np.polyval(scale, expected["moisture"][:20]), atol=0.2)
    np.testing.assert_allclose(band[:, 1], np.polyval(scale, edges), atol=0.3)

    gap = chart.locator(".shade.failure").bounding_box()
    page.mouse.move(gap["x"] + gap["width"] / 2, gap["y"] + 20)
    expect(page.locator("#trend-note")).to_contain_text(f"{MARKUP} · Failure · 2 values")
    assert all(url.startswith(get_page_url(daemon)) for url in requested)


def test_spectrum_outside_the_envelope_is_highlighted_and_has_no_value(daemon, line, page):
    typical = line.model.expected_spectra.mean(axis=0)
    publish_scans(daemon.start(), [typical])
    page.goto(get_page_url(daemon))
    assert len(get_points(page.locator("#spectrum .band"))) == 2 * typical.size
    expect(page.locator("#spectrum .outside")).to_have_count(0)

    spiked = typical.copy()
    spiked[40:43] += 1
    publish_scans(daemon, [spiked])
    outside = get_points(page.locator("#spectrum .outside"))
    np.testing.assert_array_equal(
        outside, get_points(page.locator("#spectrum .curve").first)[40:43]
    )
    expect(page.locator("#status")).to_have_text("Out of specification")
    expect(page.locator("#readings b")).to_have_text(["–", "–"])
    expect(page.locator("#advice")).not_to_be_empty()


def test_new_model_is_marked_in_the_trend_and_listed(daemon, line, normal_scans, page, tmp_path):
    publish_scans(daemon.start(), list(normal_scans[:10]))
    newer = calibd.transfer_model(
        line.primary, make_secondary().scan_table(line.standards), method="sst"
    )
    calibd.save(newer, tmp_path / "newer.calib")
    daemon.configure({"line1": tmp_path / "newer.calib"}).process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.get_metric("calibd_model_info", model=newer.id), "the reload")
    publish_scans(daemon, list(normal_scans[10:20]))

    page.goto(get_page_url(daemon))
    chart = page.get_by_role("img", name="moisture")
    expect(chart.locator("text.mark")).to_have_text("transfer: sst")
    first_new = get_points(chart.locator(".curve"))[10, 0]
    assert float(chart.locator("line.mark").get_attribute("x1")) == pytest.approx(
        first_new, abs=0.1
    )
    expect(page.locator("#history code")).to_have_text([newer.id, line.model.id])
    expect(page.locator("#history .active")).to_contain_text("new in the configuration")


def test_long_span_is_downsampled_and_a_pause_breaks_the_line(daemon, normal_scans, page):
    now = time.time()
    ages_s = [9 * 3600, *np.linspace(7, 5, 400) * 3600, *np.linspace(1.5, 1.1, 99) * 3600]
    timed = [{"values": normal_scans[0], "time": now - age} for age in ages_s]
    publish_scans(daemon.start(), timed)
    assert [r["seq"] for r in fetch_detail(daemon)["results"]] == list(
        range(501 - TREND_POINTS, 501)
    )
    sampled = [result["seq"] for result in fetch_detail(daemon, span="8h")["results"]]
    assert sampled[0] == 2 and sampled == sorted(sampled)
    assert len(sampled) == pytest.approx(TREND_POINTS * 2.4 / 8, abs=3)

    page.goto(get_page_url(daemon))
    page.get_by_label("Time span").select_option("8h")
    expect(page.locator("#trend-note")).to_contain_text(f"{len(sampled)} of ")
    expect(page.get_by_role("img", name="moisture").locator(".curve")).to_have_count(2)
    page.get_by_label("Time span").select_option("1h")
    expect(page.locator("#trend")).to_have_text("No scan in this time.")


def test_instruments_are_sorted_by_severity_and_filtered(
    daemon, line, normal_scans, page, tmp_path
):
    models = {f"line{number}": line.path for number in range(1, 99)} | {MARKUP: line.path}
    daemon.configure(models | {"zinc": tmp_path / "missing.calib"}).launch()
    wait_until(
        lambda: daemon.assert_running() and daemon.get_metric("calibd_online") == 99,
        "the instruments",
    )
    publish_scans(daemon, [normal_scans[0]], MARKUP)

    page.goto(get_page_url(daemon))
    expect(page.locator("#counts .badge")).to_have_text(["1 failure", "99 normal"])
    expect(page.locator("#name")).to_have_text("zinc")
    expect(page.locator("#advice")).to_contain_text("missing.calib")
    names = page.locator("#instruments a:visible b")
    assert names.all_inner_texts()[:5] == ["zinc", MARKUP, "line1", "line2", "line3"]

    page.get_by_label("Find an instrument").fill("<IMG")
    expect(names).to_have_text([MARKUP])
    names.click()
    expect(page.locator("#name")).to_have_text(MARKUP)
    page.reload()
    expect(page.locator("#trend-note")).to_have_text("1 scan")
    expect(page.locator("#content img")).to_have_count(0)


def test_thz_classifier_shows_its_classes_and_both_quantities(daemon, page, tmp_path):
    rng = np.random.default_rng(0)
    materials = {"HDPE": thz.MATERIALS["HDPE"], "<b>PET": thz.MATERIALS["PET"]}
    spectra = thz.measure_slabs(thz.ThzInstrument(), thz.draw_slabs(rng, 24, materials), rng)
    messages = list(build_scan_messages(spectra.take(range(4))))
    calibd.save(calibd.fit(spectra, "material"), tmp_path / "thz.calib")
    publish_scans(daemon.configure({"line1": tmp_path / "thz.calib"}).start(), messages)

    page.goto(get_page_url(daemon))
    expect(page.locator("#readings b")).to_have_text("<b>PET")
    confidence = daemon.get_metric("calibd_class_confidence", **{"class": "<b>PET"})
    expect(page.locator("#readings small")).to_have_text(f"{confidence:.0%} confident")
    chart = page.get_by_role("img", name="material")
    expect(chart.locator("text")).to_have_text(["HDPE", "<b>PET"])
    assert chart.locator(".dots").get_attribute("d").count("M") == 4
    quantities = ["refractive index", "absorption, cm⁻¹"]
    expect(page.locator("#spectrum figcaption b")).to_have_text(quantities)
    assert min(fetch_detail(daemon)["spectrum"][0]["axis"]) > 0

    def matches_pet_index():
        index = fetch_detail(daemon)["spectrum"][0]["values"]
        return np.allclose(index, thz.MATERIALS["PET"].n, rtol=0.05, atol=0)

    # The spectrum is refreshed once a second, so it may still be that of the previous scan.
    wait_until(matches_pet_index, "the last scan's spectrum")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_alert_is_shown_while_the_daemon_is_unresponsive(daemon, normal_scans, browser, fault):
    publish_scans(daemon.start(), [normal_scans[0]])
    # Not the `page` fixture, which fails on a failed request.
    with browser.new_page() as tab:
        tab.goto(get_page_url(daemon))
        expect(tab.locator("#status")).to_have_text("Normal")
        expect(tab.get_by_role("alert")).to_be_hidden()
        daemon.process.send_signal(fault)
        expect(tab.get_by_role("alert")).to_contain_text("calibd is not answering")
        expect(tab.locator("#content")).to_have_css("filter", "grayscale(1)")
        daemon.kill()
        daemon.start()
        expect(tab.get_by_role("alert")).to_be_hidden()
