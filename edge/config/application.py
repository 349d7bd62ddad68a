"""Config tables of what is applied: rates, product and jobs."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field, model_validator

from edge.config.field_types import ConfigPath
from edge.files.toml import StrictModel

Rate = Annotated[float, Field(gt=0, le=10_000)]


class Rates(StrictModel):
    """Application rates.

    Take each from the product's label. Downy mildew fungicides mostly protect, and infection is
    invisible for days, so a vine that looks clean still needs its dose.
    """

    base_l_ha: Rate = Field(description="The rate that you would spray with no camera.")
    max_l_ha: Rate | None = Field(
        None, description="The rate on the most severe disease. By default `base_l_ha`."
    )
    clean_l_ha: Rate | None = Field(
        None, description="The rate on foliage with no symptoms. By default `base_l_ha`."
    )
    gap_shutoff: bool = Field(
        True, description="Close a section in a gap. If false, gaps get the base rate."
    )
    spot_spraying: bool = Field(False, description="Close a section on foliage with no symptoms.")
    full_cover: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Clean canopy with less cover than this fraction gets a proportionally lower "
        "rate.",
    )
    thinnest_scale: float = Field(
        0.5, gt=0, le=1, description="The lowest factor by which `full_cover` scales a rate."
    )

    @model_validator(mode="after")
    def _check_order(self) -> Rates:
        base_description = f"rates.base_l_ha ({self.base_l_ha:g})"
        if self.highest_l_ha < self.base_l_ha:
            raise ValueError(f"rates.max_l_ha ({self.max_l_ha:g}) is below {base_description}")
        if self.clean_l_ha and self.clean_l_ha > self.base_l_ha:
            raise ValueError(f"rates.clean_l_ha ({self.clean_l_ha:g}) is above {base_description}")
        if self.spot_spraying and (self.clean_l_ha or self.full_cover):
            raise ValueError("spot_spraying leaves no use for clean_l_ha or full_cover")
        return self

    @property
    def highest_l_ha(self) -> float:
        return self.max_l_ha or self.base_l_ha

    @property
    def lowest_l_ha(self) -> float:
        """The lowest rate of an open section."""
        return (self.clean_l_ha or self.base_l_ha) * (self.thinnest_scale if self.full_cover else 1)


class Product(StrictModel):
    """The product in the tank."""

    name: str = Field("the product", description="Shown in messages and in the spray record.")
    treats: list[str] | None = Field(
        None,
        description="The diseases that raise the rate. By default the bundle's `default_treats`; "
        "required if the bundle has none.",
    )
    dose_per_ha: float | None = Field(
        None, gt=0, description="The amount of product at the base rate, in `unit`."
    )
    min_dose_per_ha: float | None = Field(
        None, gt=0, description="The label's minimum. Rates that imply a lower dose are refused."
    )
    max_dose_per_ha: float | None = Field(
        None, gt=0, description="The label's maximum. Rates that imply a higher dose are refused."
    )
    unit: str = Field("L", description="The unit of the doses.")
    registration_number: str | None = Field(
        None, max_length=64, coerce_numbers_to_str=True, description="For the spray record."
    )

    @model_validator(mode="after")
    def _check_limits(self) -> Product:
        if (self.min_dose_per_ha or self.max_dose_per_ha) and not self.dose_per_ha:
            raise ValueError("the label's limits need dose_per_ha")
        return self


class FieldFiles(StrictModel):
    """Where to spray, and at what base rate. Needs `speed.source` "nmea" or "gpsd"."""

    boundary: ConfigPath | None = Field(
        None, description="A file of polygons to spray within, excluding their holes."
    )
    exclusions: Annotated[
        list[ConfigPath],
        BeforeValidator(lambda paths: paths if isinstance(paths, list) else [paths]),
    ] = Field(
        [],
        max_length=64,
        description="A file, or a list of files, of areas not to spray. Lines and points need "
        "`buffer_m`.",
    )
    buffer_m: float = Field(
        0.0,
        ge=0,
        le=500,
        description="The width left unsprayed inside the boundary and around each exclusion.",
    )
    prescription: ConfigPath | None = Field(None, description="A file of base rates by position.")
    rate_property: str | None = Field(
        None,
        description="The attribute of a shapefile or GeoJSON prescription that holds L/ha. By "
        "default it is detected by its name.",
    )
    overlap_control: bool = Field(
        False, description="Close a section over an area that has already had its dose."
    )

    def merge_job_field(self, job_field: FieldFiles) -> FieldFiles:
        """Apply `job_field` on top. A job can add exclusions and buffer, but remove neither."""
        source = job_field if job_field.prescription else self
        return self.model_copy(
            update={
                "boundary": job_field.boundary or self.boundary,
                "exclusions": [*self.exclusions, *job_field.exclusions],
                "buffer_m": max(self.buffer_m, job_field.buffer_m),
                "prescription": source.prescription,
                "rate_property": source.rate_property,
                "overlap_control": self.overlap_control or job_field.overlap_control,
            }
        )


class Job(StrictModel):
    """A preset, selected on the cab page or by `edge run --job`.

    Omitted keys keep the config's values.
    """

    name: str = Field(
        min_length=1, max_length=64, description="Shown on the cab page and in the spray record."
    )
    block: str | None = Field(
        None,
        max_length=64,
        description="Maps and prescriptions are grouped by block. By default `name`.",
    )
    operator: str | None = Field(
        None, max_length=64, description="Replaces the config's `operator`."
    )
    row_spacing_m: float | None = Field(
        None, gt=0, le=20, description="Replaces the config's `row_spacing_m`."
    )
    rates: Rates | None = Field(None, description="Replaces the whole of `[rates]`.")
    product: Product | None = Field(None, description="Replaces the whole of `[product]`.")
    field: FieldFiles | None = Field(
        None,
        description="Its boundary and prescription replace those of `[field]`. Its exclusions are "
        "added, and the larger `buffer_m` applies.",
    )
