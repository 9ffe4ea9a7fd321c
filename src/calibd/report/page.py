"""Rendering of a report as one HTML file, with no script and no external resource."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from calibd.errors import InputError
from calibd.report.figures import Figure, require_matplotlib
from calibd.report.tables import Table

# A paragraph, a bulleted list, a table, tables side by side, or a figure.
type Block = str | list[str] | Table | tuple[Table, ...] | Figure
# The blocks under each heading, in page order.
type Sections = dict[str, Sequence[Block]]


def check_report_path(path: Path) -> None:
    """Raise InputError, before a long computation, if its report could not be written to `path`.

    The suffix must be HTML's, so that a misplaced argument cannot overwrite an input file.
    """
    require_matplotlib()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: a report is an HTML file; end its name with .html")
    if not path.parent.is_dir():
        raise InputError(f"{path}: the directory {path.parent} does not exist")


def render_page(title: str, summary: str, metadata: Mapping[str, str], sections: Sections) -> str:
    """Return the HTML of a report, to be written as UTF-8. All text is escaped.

    Parameters
    ----------
    metadata : mapping of str to str
        The names and values in the page header.
    sections : dict
        The blocks under each heading. A section whose blocks are all empty is omitted.
    """
    environment = Environment(
        loader=PackageLoader("calibd.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["table"] = lambda block: isinstance(block, Table)
    environment.tests["figure"] = lambda block: isinstance(block, Figure)
    created = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, by calibd {version('calibd')}"
    return environment.get_template("page.html").render(
        title=title,
        summary=summary,
        metadata={**metadata, "Created": created},
        sections={heading: blocks for heading, blocks in sections.items() if any(blocks)},
    )
