"""Define what all figures share: their style, and the form in which the page holds them."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

DPI = 110
COLOURS = ("#1b9e77", "#2c5bc7", "#d9541e", "#a23ab8", "#c9a100")  # of populations or components
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # or Matplotlib measures every tick, to keep the title clear of them
    "text.parse_math": False,  # names from a config are text
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "image.composite_image": False,
    "hatch.color": "0.25",
    "hatch.linewidth": 0.5,
}


@dataclass(frozen=True)
class Picture:
    """A picture is a figure rendered as PNG bytes, with its caption and its file's stem."""

    name: str
    caption: str
    png: bytes

    @property
    def uri(self) -> str:
        """Return the image as a data URI, which embeds it in the page."""
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


Sections = dict[str, list[Picture]]  # by their titles


def picture(name: str, caption: str, figure: Figure) -> Picture:
    """Render a Matplotlib figure as a `Picture` with this name and caption."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI, pil_kwargs={"compress_level": 3})
    return Picture(name, caption, buffer.getvalue())


def plain_numbers(value: float, _: Any = None) -> str:
    """Format a tick's value as plain text, which avoids Matplotlib's slow maths parser."""
    is_large = abs(value) >= 1e5
    text = (
        np.format_float_scientific(value, 5, trim="-", exp_digits=1).replace("+", "")
        if is_large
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
