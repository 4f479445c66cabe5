"""Pictures as SVG that can stand inline in one page, many at a time."""

import io
import re
from collections.abc import Callable
from xml.etree import ElementTree

import numpy as np
import seaborn as sns
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.text import Text

from unitlik.display.forest import RESIZABLE

# Text stays text, and the same picture always gives the same file.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "unitlik", "font.size": 10}
_FEW_POINTS = 10
_INVISIBLE = 0.25  # in points
_CURVE = re.compile(r"(?:unit|support)-(\d+)")


def inline_svg(draw: Callable[[Axes], object], size: tuple[float, float], description: str) -> tuple[Markup, list[int]]:
    """Draw on new axes, outside pyplot and the user's theme. Return the SVG, and the units whose curves it has.

    Each such curve carries its unit's position as `data-unit`.
    """
    with style.context(["default", _SETTINGS]):
        figure = Figure(figsize=size, layout="constrained")
        ax = figure.subplots()
        ax.set_gid(RESIZABLE)
        sns.despine(ax=ax)
        draw(ax)
        for text in figure.findobj(Text):
            text.set_path_effects([])  # an outlined label would be written as shapes
        written = io.StringIO()
        figure.savefig(written, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))

    root, units = ElementTree.fromstring(written.getvalue()), []
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        if element.tag == "style":
            element.text = ""
        if element.tag == "g" and (curve := _CURVE.fullmatch(element.attrib.pop("id", ""))):
            element.set("data-unit", curve.group(1))
            units.append(int(curve.group(1)))
        if "d" in element.attrib:
            element.set("d", _shorter(element.attrib["d"]))
    widest = f"max-width: {1.2 * figure.get_figwidth():.1f}in"
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": description, "style": widest}
    return Markup(ElementTree.tostring(root, encoding="unicode")), sorted(set(units))


def _shorter(path: str) -> str:
    """Write a path with fewer digits, and a long line without the points that the eye would not miss."""
    if path.count("L") > _FEW_POINTS and re.fullmatch(r"M[-\d.\sL]+", path):
        line = Path(np.array(re.sub("[ML]", " ", path).split(), float).reshape(-1, 2))
        line.simplify_threshold = _INVISIBLE
        points = np.asarray(line.cleaned(simplify=True).vertices)[:-1]  # the last one only marks the end
        return "M " + " L ".join(f"{x:.1f} {y:.1f}" for x, y in points)
    return re.sub(r"(\.\d\d)\d+|\s+", lambda found: found.group(1) or " ", path)
