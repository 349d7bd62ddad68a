"""The spray record: one line for each date, machine and job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from edge.field.maps.passes import Pass, get_date_order
from edge.files.tables import Row

NEGLIGIBLE_FRACTION = 0.01  # of the litres, when naming their basis


def build_spray_record(
    passes: Sequence[Pass], operator: str | None, weather_by_date: Mapping[str, str]
) -> list[Row]:
    """Sum `passes`. `operator` applies to those whose config and job name none."""
    groups = defaultdict(list)
    for pass_ in sorted(passes, key=lambda pass_: get_date_order(pass_.date)):
        config = pass_.config
        product = config.product.model_dump_json()
        key = pass_.date, pass_.machine, pass_.job, pass_.block, config.operator, config.rates
        groups[key, product].append(pass_)
    return [_build_line(group, operator, weather_by_date) for group in groups.values()]


def _build_line(
    passes: Sequence[Pass], operator: str | None, weather_by_date: Mapping[str, str]
) -> Row:
    first = passes[0]
    product = first.config.product
    applications = [pass_.application for pass_ in passes]
    used_l = sum(application.used_l for application in applications)
    uniform_l = sum(application.uniform_l for application in applications)
    unreported_l = sum(application.unreported_l for application in applications)
    product_used = None
    if product.dose_per_ha and first.config.rates and used_l:
        amount = used_l * product.dose_per_ha / first.config.rates.base_l_ha
        product_used = f"{amount:.3f} {product.unit}"
    # The drive to the field, with nothing applied, must not move the start of the application.
    timed = [application for application in applications if application.used_l] or applications
    start_time = min(
        (filter(None, (application.start_time for application in timed))), default=None
    )
    end_time = max((filter(None, (application.end_time for application in timed))), default=None)
    return {
        "date": first.date,
        "job": first.job,
        "block": first.block,
        "area_ha": round(sum(application.area_ha for application in applications), 4),
        "litres": round(used_l, 2),
        "basis": _describe_basis(used_l, unreported_l),
        "product": product.name,
        "product_used": product_used,
        "uniform_litres": round(uniform_l, 2),
        "saved_pct": round(100 * (1 - used_l / uniform_l), 1) if uniform_l else None,
        "machine": first.machine,
        "operator": first.config.operator or operator,
        "start_time": start_time.isoformat(timespec="seconds") if start_time else None,
        "end_time": end_time.isoformat(timespec="seconds") if end_time else None,
        "registration_number": product.registration_number,
        "weather": weather_by_date.get(first.date),
    }


def _describe_basis(used_l: float, unreported_l: float) -> str:
    if not used_l:
        return "nothing applied"
    if unreported_l <= NEGLIGIBLE_FRACTION * used_l:
        return "reported"
    if unreported_l >= (1 - NEGLIGIBLE_FRACTION) * used_l:
        return "commanded"
    return f"{unreported_l:.1f} L commanded, the rest reported"
