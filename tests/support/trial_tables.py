"""Published experiments, and a writer of trial tables."""

# Montgomery, Design and Analysis of Experiments: vascular grafts, by pressure, in six blocks.
GRAFT_YIELDS = {
    "8500": [90.3, 89.2, 98.2, 93.9, 87.4, 97.9],
    "8700": [92.5, 89.5, 90.6, 94.7, 87.0, 95.8],
    "8900": [85.5, 90.8, 89.6, 86.2, 88.0, 93.4],
    "9100": [82.5, 89.5, 85.6, 87.4, 78.9, 90.7],
}
# The data set `sweetpotato` of R's agricolae (International Potato Center), by virus.
SWEET_POTATO_YIELDS = {
    "cc": [28.5, 21.7, 23.0],
    "fc": [14.9, 10.6, 13.1],
    "ff": [41.8, 39.2, 28.0],
    "oo": [38.2, 40.4, 32.1],
}
PLOT_MEANS_PCT = {
    "untreated": [40, 46, 36, 42],
    "copper": [10, 15, 9, 14],
    "biological": [30, 38, 29, 27],
}


def write_csv(path, header, rows):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def write_leaf_scores(path, growth_by_date=None):
    """Write three leaves for each plot of PLOT_MEANS_PCT, scaled by each date's factor."""
    rows = [
        (treatment, block, f"{block}0{index}", round(factor * (mean_pct + offset_pct), 3), date)
        for date, factor in (growth_by_date or {"": 1}).items()
        for index, (treatment, means_pct) in enumerate(PLOT_MEANS_PCT.items(), 1)
        for block, mean_pct in enumerate(means_pct, 1)
        for offset_pct in (-9, 0, 9)
    ]
    return write_csv(path, "treatment,block,plot,severity_pct,date", rows)
