"""What all figures share: their style, and their form in the page."""

import base64
import io
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

DPI = 110
COLOURS = ("#1b9e77", "#2c5bc7", "#d9541e", "#a23ab8", "#c9a100")  # of populations or components
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "text.parse_math": False,  # names from a config are text
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "image.composite_image": False,
    "hatch.color": "0.25",
    "hatch.linewidth": 0.5,
}


@dataclass(frozen=True)
class Picture:
    name: str  # of its file
    caption: str
    png: bytes

    @property
    def uri(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


def picture(name: str, caption: str, figure: Figure) -> Picture:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI, pil_kwargs={"compress_level": 3})
    return Picture(name, caption, buffer.getvalue())


def plain_numbers(value: float, _: Any = None) -> str:
    """A tick label that needs no maths parser, which is slow."""
    text = (
        f"{value:.0e}".replace("e+0", "e").replace("e-0", "e-")
        if abs(value) >= 1e5
        else f"{value:g}"
    )
    return text.replace("-", "−")


def log_axis(axes: Any, which: str, ticks: Any = None) -> None:
    """Make the x or y axis logarithmic, with plain labels."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    if ticks is not None:
        axis.set_ticks(ticks)
    axis.set_major_formatter(plain_numbers)
    axis.set_minor_locator(NullLocator())
