"""Figures and self-contained HTML pages, in which users' text stays text."""

import base64
import functools
import io
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from moe_jax.errors import import_extra
from moe_jax.files import replacing

jinja2 = import_extra("jinja2", "analysis")
matplotlib = import_extra("matplotlib", "analysis")

from matplotlib.axes import Axes  # noqa: E402  # Only once the extra is known to be there.
from matplotlib.axis import Axis  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

__all__ = ["Axes", "Axis", "Figure", "colour", "listed", "panels", "styled", "write_page"]


_STYLE = {
    "text.parse_math": False,  # A label may hold a $.
    "svg.fonttype": "none",  # The browser has fonts for more scripts than Matplotlib does.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "axes.titlesize": 10,
}


def styled[**Arguments, Result](draw: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Draws in the reports' style, and leaves Matplotlib's settings as they were."""

    @functools.wraps(draw)
    def drawn(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        with matplotlib.rc_context(_STYLE):
            return draw(*args, **options)

    return drawn


def panels(
    count: int, height: float = 3.2, sharey: bool = False, width_ratios: list[int] | None = None
) -> tuple[Figure, list[Axes]]:
    """A figure of the page's width, and its row of axes."""
    figure = Figure((10, height), layout="constrained")
    (row,) = figure.subplots(1, count, squeeze=False, sharey=sharey, width_ratios=width_ratios)
    return figure, list(row)


def listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:12])) + (f" and {len(items) - 12} more" if items[12:] else "")


def colour(index: int) -> str:
    """One of 60 colours, of which the first ten are the most distinct. -1, for none, is white."""
    if index < 0:
        return "#ffffff"
    tab20, *others = (matplotlib.colormaps[name].colors for name in ("tab20", "tab20b", "tab20c"))
    colours = [*tab20[::2], *tab20[1::2], *others[0], *others[1]]
    return matplotlib.colors.to_hex(colours[index % len(colours)])


@styled
def _image(figure: Figure) -> str:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="svg", dpi=150)
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def write_page(path: Path, template: str, **values: object) -> None:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("moe_jax.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    pages.filters |= {"image": _image, "colour": colour}
    with replacing(path) as file:
        file.write(pages.get_template(template).render(values).encode(errors="replace"))
