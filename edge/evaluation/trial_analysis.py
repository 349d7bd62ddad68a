"""Compare a trial's treatments at each assessment and over the season. The plot is the unit."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Literal, get_args

from edge.errors import EdgeError
from edge.evaluation import efficacy
from edge.evaluation.anova import Anova, DesignError, fit_anova
from edge.evaluation.trial_data import Assessment, Plot, PlotMean, TrialData, normalize_level

Design = Literal["rcbd", "crd"]  # randomized blocks; completely randomized
Transform = Literal["none", "arcsine", "log"]
RESIDUAL_CHECK_ALPHA = 0.05
MAX_TREATMENTS = 200
MAX_PLOTS = 5000


@dataclass(frozen=True)
class TrialOptions:
    control: str
    design: Design | None = None  # by default rcbd if the table has blocks
    transform: Transform = "none"
    alpha: float = 0.05


@dataclass(frozen=True)
class TreatmentEstimate:
    values: list[float]  # one for each plot
    mean: float
    standard_error: float | None
    efficacy_pct: float | None
    efficacy_interval_pct: tuple[float, float] | None
    tukey_group: str | None


@dataclass(frozen=True)
class TreatmentComparison:
    """One variable, by treatment. Only `anova` and the Tukey groups are on a transformed scale."""

    estimates: dict[str, TreatmentEstimate]
    anova: Anova | None


@dataclass(frozen=True)
class TrialAnalysis:
    data: TrialData
    options: TrialOptions  # with the design and the control's spelling resolved
    treatments: list[str]  # the control first
    severity: dict[Assessment, TreatmentComparison]  # in date order
    audpc: TreatmentComparison | None  # with two or more assessments
    warnings: list[str] = field(default_factory=list)

    @property
    def final_assessment(self) -> Assessment:
        return max(self.severity)


def analyse_trial(data: TrialData, options: TrialOptions) -> TrialAnalysis:
    """Raise DesignError if no assessment can be analysed."""
    plots = list(dict.fromkeys(plot_mean.plot for plot_mean in data.plot_means))
    options = _resolve_options(data, plots, options)
    treatments = list(dict.fromkeys([options.control, *(plot.treatment for plot in plots)]))
    severities: dict[Assessment, dict[Plot, float]] = defaultdict(dict)
    for plot_mean in sorted(data.plot_means, key=lambda plot_mean: plot_mean.assessment):
        severities[plot_mean.assessment][plot_mean.plot] = plot_mean.severity_pct
    warnings = [*data.warnings, *_check_replication(plots, options)]
    errors: list[str] = []

    def compare_treatments(
        values: Mapping[Plot, float], name: str, maximum: float = 100
    ) -> TreatmentComparison:
        try:
            anova = _fit_plots(values, options, maximum)
            warnings.extend(f"{name}: {warning}" for warning in _check_residuals(anova, options))
        except DesignError as error:
            anova = None
            errors.append(str(error))
            warnings.append(f"{name}: no analysis of variance: {error}")
        comparison = _estimate_treatments(values, anova, options)
        control = comparison.estimates.get(options.control)
        if control is None or control.mean == 0:
            warnings.append(f"{name}: no efficacy, since the control has no disease or no score")
        return comparison

    severity = {
        assessment: compare_treatments(
            values, f"severity at {assessment.label}".removesuffix(" at ")
        )
        for assessment, values in severities.items()
    }
    if not any(comparison.anova for comparison in severity.values()):
        raise DesignError(f"{data.path}: cannot be analysed: {errors[-1]}")
    audpc = None
    if len(severities) > 1:
        days = [assessment.day for assessment in severities]
        areas = {
            plot: efficacy.compute_audpc([values[plot] for values in severities.values()], days)
            for plot in plots
            if all(plot in values for values in severities.values())
        }
        if incomplete_count := len(plots) - len(areas):
            warnings.append(f"AUDPC: left out {incomplete_count} plots that lack an assessment")
        audpc = compare_treatments(areas, "AUDPC", 100 * (days[-1] - days[0])) if areas else None
    return TrialAnalysis(data, options, treatments, severity, audpc, warnings)


def compute_standard_error(values: Sequence[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def list_plot_means(
    analysis: TrialAnalysis, treatment: str, assessment: Assessment
) -> list[PlotMean]:
    return [
        plot_mean
        for plot_mean in analysis.data.plot_means
        if plot_mean.plot.treatment == treatment and plot_mean.assessment == assessment
    ]


def _resolve_options(data: TrialData, plots: list[Plot], options: TrialOptions) -> TrialOptions:
    if not 0 < options.alpha < 0.5:
        raise EdgeError(f"alpha is {options.alpha}; expected a value between 0 and 0.5")
    if options.design not in (None, *get_args(Design)):
        raise EdgeError(f"design is {options.design!r}; expected rcbd or crd")
    if options.transform not in get_args(Transform):
        raise EdgeError(f"transform is {options.transform!r}; expected none, arcsine or log")
    treatments = {normalize_level(plot.treatment): plot.treatment for plot in plots}
    if len(treatments) > MAX_TREATMENTS or len(plots) > MAX_PLOTS:
        raise EdgeError(
            f"{data.path}: has {len(treatments)} treatments in {len(plots)} plots; "
            f"the limits are {MAX_TREATMENTS} and {MAX_PLOTS}"
        )
    control = treatments.get(normalize_level(options.control))
    if control is None:
        raise EdgeError(
            f"{data.path}: the control {options.control!r} is not one of its treatments: "
            f"{', '.join(treatments.values())}"
        )
    if options.design == "rcbd" and len(set(map(_get_block, plots))) < 2:
        raise DesignError(f"{data.path}: --design rcbd needs a block column with two blocks")
    has_blocks = len({plot.block for plot in plots}) > 1
    design = options.design or ("rcbd" if has_blocks else "crd")
    return replace(options, control=control, design=design)


def _check_replication(plots: list[Plot], options: TrialOptions) -> list[str]:
    plot_counts = Counter(plot.treatment for plot in plots)
    warnings = [
        f"treatment {treatment!r} has one plot, so no standard error; check its spelling"
        for treatment, count in plot_counts.items()
        if count == 1
    ]
    cell_counts = Counter((plot.treatment, _get_block(plot)) for plot in plots)
    cell_count = len(plot_counts) * len(set(map(_get_block, plots)))
    is_balanced = len(cell_counts) == cell_count and len(set(cell_counts.values())) == 1
    if options.design == "rcbd" and not is_balanced:
        warnings.append("the blocks are unequal, so Tukey's test compares block-adjusted means")
    return warnings


def _fit_plots(values: Mapping[Plot, float], options: TrialOptions, maximum: float) -> Anova:
    """`maximum` is the value of a wholly diseased plot."""
    transforms: dict[str, Callable[[float], float]] = {
        "none": float,
        "arcsine": lambda value: math.asin(math.sqrt(min(value / maximum, 1))),
        "log": math.log1p,
    }
    return fit_anova(
        [transforms[options.transform](value) for value in values.values()],
        [plot.treatment for plot in values],
        list(map(_get_block, values)) if options.design == "rcbd" else None,
        options.alpha,
    )


def _check_residuals(anova: Anova, options: TrialOptions) -> list[str]:
    advice = "; try --transform arcsine or log" if options.transform == "none" else ""
    checks = {
        "are not normal (Shapiro-Wilk": anova.shapiro_p,
        "differ in spread between treatments (Levene": anova.levene_p,
    }
    return [
        f"the residuals {finding} p = {p_value:.2g}){advice}"
        for finding, p_value in checks.items()
        if p_value is not None and p_value < RESIDUAL_CHECK_ALPHA
    ]


def _estimate_treatments(
    values: Mapping[Plot, float], anova: Anova | None, options: TrialOptions
) -> TreatmentComparison:
    plots_by_treatment = defaultdict(list)
    for plot in sorted(values, key=_get_block):
        plots_by_treatment[plot.treatment].append(plot)
    control_plots = plots_by_treatment.get(options.control, [])
    control_values = [values[plot] for plot in control_plots]
    control_blocks = list(map(_get_block, control_plots))
    estimates = {}
    for treatment, plots in plots_by_treatment.items():
        plot_values = [values[plot] for plot in plots]
        efficacy_pct = interval_pct = None
        if control_values:
            efficacy_pct = efficacy.compute_efficacy_pct(plot_values, control_values)
        if control_values and treatment != options.control:
            blocks = list(map(_get_block, plots))
            has_same_blocks = blocks == control_blocks and len(set(blocks)) == len(blocks)
            is_paired = options.design == "rcbd" and has_same_blocks
            interval_pct = efficacy.compute_efficacy_interval_pct(
                plot_values, control_values, is_paired, options.alpha
            )
        estimates[treatment] = TreatmentEstimate(
            values=plot_values,
            mean=fmean(plot_values),
            standard_error=compute_standard_error(plot_values),
            efficacy_pct=efficacy_pct,
            efficacy_interval_pct=interval_pct,
            tukey_group=anova.tukey_groups[treatment] if anova else None,
        )
    return TreatmentComparison(estimates, anova)


def _get_block(plot: Plot) -> str:
    """With `--design rcbd`, replicates are the blocks of a table that names none."""
    return plot.block or plot.replicate
