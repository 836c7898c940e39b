"""Build the page as a tree, so that text is escaped wherever it comes from."""

import io
import threading
import warnings
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelrl.reporting.style import GREY, INK

__all__ = ["WIDE", "document", "figure", "table", "tag"]

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_WIDTH, _LEFT, _BOTTOM, _LETTER = 4.2, 0.68, 0.46, 0.068  # inches
WIDE = 6.2  # the width of a plot in a "wide" grid
_LOOK = {
    "font.size": 9.5,
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "svg.fonttype": "none",  # the browser sets the text, so every script can be read
    "svg.hashsalt": "kernelrl",
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color"], GREY),
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
}
_DRAWING = threading.Lock()  # Matplotlib's style and the warning filters belong to the process.


def tag(name: str, *children: Element | str, **attributes: str) -> Element:
    """Return an element with text or with other elements. `kind` stands for the class."""
    element = Element(name, {{"kind": "class"}.get(k, k): v for k, v in attributes.items()})
    element.text = "".join(child for child in children if isinstance(child, str))
    element.extend(child for child in children if not isinstance(child, str))
    return element


def table(rows: Sequence[Sequence[str]], caption: str) -> Element:
    """Return a table under its first row, which scrolls sideways if it must."""
    head = tag("thead", tag("tr", *(tag("th", cell, scope="col") for cell in rows[0])))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows[1:]))
    return tag("div", tag("h3", caption), tag("div", tag("table", head, body), kind="scroll"))


def figure(
    title: str, draw: Callable[[Axes], object], height: float, note: str = "", width: float = _WIDTH
) -> Element:
    """Return one plot as an image of its own, so that a narrow page can stack them."""
    image = io.BytesIO()
    with _DRAWING, style.context(["default", _LOOK]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas = Figure((width, height))
        draw(ax := canvas.add_subplot())
        for bar in ax.child_axes:
            bar.set_ylabel("")  # the caption says it
        # Fixed margins line the plots up, and take half the time of a layout engine.
        letters = max((len(text.get_text()) for text in ax.get_yticklabels()), default=0)
        labels = _LETTER * letters + (0.3 if ax.get_ylabel() else 0.15)
        left = max(_LEFT, labels) if letters else 0.15
        right, top = 0.68 if ax.child_axes else 0.2, 0.34 if ax.get_legend() else 0.2
        across, tall = width - left - right, height - _BOTTOM - top
        ax.set_position((left / width, _BOTTOM / height, across / width, tall / height))
        canvas.savefig(image, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    source = "data:image/svg+xml;base64," + b64encode(image.getvalue()).decode()
    parts = [tag("figcaption", title), tag("img", src=source, alt=f"Plot: {title}")]
    return tag("figure", *parts, *([tag("p", note)] if note else []))


def document(title: str, parts: Iterable[Element]) -> str:
    """Return a whole page, which may load nothing and run nothing."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    page = tag("html", head, tag("body", tag("main", *parts)), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"
