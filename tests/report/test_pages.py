"""The reports, as the commands write them and as a browser shows them."""

import base64
from copy import replace
from xml.etree import ElementTree

import pytest

from calibd import transfer_model
from tests.support.browser import browser, page  # noqa: F401
from tests.support.instruments import fit_primary_model, simulate_pair
from tests.support.transfer_fixture import write_spectra

MARKUP_ID = "<b>lot 7</b>"
MARKUP_TARGET = "_H₂O $x^$ <i>水分</i>"


@pytest.fixture
def open_report(page):  # noqa: F811
    """Open a report, and check that it is self-contained, renders its images and fits a phone."""

    def open_path(path):
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        return page

    return open_path


def locate_section(tab, heading):
    return tab.locator("section", has=tab.get_by_role("heading", name=heading, exact=True))


def extract_svg_text(image):
    svg = base64.b64decode(image.get_attribute("src").partition(",")[2])
    return " ".join(ElementTree.fromstring(svg).itertext())


def test_comparison_report_has_the_printed_ranking_and_every_figure(cli, open_report, tmp_path):
    fit_primary_model().save(tmp_path / "m.calib")
    secondary = write_spectra(simulate_pair().standards.take(range(6)), tmp_path / "secondary.csv")
    methods = [argument for name in ("auto", "dtw", "rf-dosc") for argument in ("--method", name)]
    report = tmp_path / "report.html"
    result = cli(
        "compare", tmp_path / "m.calib", "--secondary", secondary, "--report", report, *methods
    )
    tab = open_report(report)

    rows = (
        locate_section(tab, "Ranking").locator("table").first.locator("tbody tr").all_inner_texts()
    )
    assert [row.split() for row in rows] == [row.split() for row in result.out.splitlines()[2:6]]
    for heading, expected in {
        "Predicted against reference": "no transfer",
        "Error against the number of standards": "auto",
        "Spectra before and after": "After dtw",
        "Warping path": "secondary wavelength (nm)",
        "Chosen wavelengths": "of 100 channels",
    }.items():
        assert expected in extract_svg_text(locate_section(tab, heading).locator("img").first)
    assert fit_primary_model().id in tab.locator("header").inner_text()
    assert report.stat().st_size < 2_000_000


def test_validation_report_escapes_user_text(cli, open_report, tmp_path):
    model = transfer_model(fit_primary_model(), simulate_pair().standards, method="sst")
    unseen = simulate_pair().unseen
    replace(model, targets=(MARKUP_TARGET, "protein")).save(tmp_path / "line.calib")
    scans = replace(
        unseen,
        ids=(MARKUP_ID, *unseen.ids[1:]),
        columns={MARKUP_TARGET: unseen.get_text("moisture")},
    )
    report = tmp_path / "report.html"
    cli(
        "validate",
        tmp_path / "line.calib",
        write_spectra(scans, tmp_path / "s.csv"),
        "--report",
        report,
    )
    tab = open_report(report)

    assert tab.locator("b, i").count() == 0
    first = locate_section(tab, "Scans").locator("tbody tr").first.locator("td").all_inner_texts()
    assert (first[0], float(first[2])) == (MARKUP_ID, unseen.get_numbers("moisture")[0])
    assert MARKUP_TARGET in extract_svg_text(tab.locator("img").first)
