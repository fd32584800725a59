"""How a user names a file, and describes the table of a bandpass or a beam."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from dustsep.physics.bands import Convention, RayleighJeans
from dustsep.settings import NonNegative, Settings


def resolve_path(name: str, root: str | None = None) -> Path:
    return (Path(root or ".").expanduser() / Path(name).expanduser()).absolute()


class File(Settings):
    """A file, which a bare name may stand for. `task=fetch` gets it from its `url`."""

    file: str | None = None
    url: str | None = None
    checksum: Annotated[str, Field(pattern=r"^(md5|sha256):[0-9a-fA-F]+$")] | None = None
    column: str | int | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value


class TableFile(File):
    file: str
    hdu: str | int | None = None


class BandpassFile(File):
    file: str
    hdu: str | int | tuple[str | int, ...] | None = None  # several are averaged
    unit: str | None = None  # of the frequencies or wavelengths
    convention: Convention = "intensity"
    k_rj: RayleighJeans = "nominal"
    range_ghz: tuple[NonNegative, NonNegative] | None = None  # rows outside it are dropped
    optional: bool = False  # without the file, the band has one frequency

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.range_ghz and self.range_ghz[0] >= self.range_ghz[1]:
            raise ValueError("`range_ghz` is [low, high], with low below high")
        return self
