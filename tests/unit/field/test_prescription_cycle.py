"""A map that edge wrote is followed on the next day, and mapped again."""

from functools import partial

import pytest
from support.map_files import TaskData
from support.synthetic_logs import (
    SPEED_M_S,
    create_machine_config,
    generate_drive_entries,
    write_log,
)

from edge.control.commands import Command
from edge.control.controller import Controller
from edge.field.geodata.loading import load_field_maps
from edge.field.maps.writing import write_maps


def drive_and_map(directory, monkeypatch, prescription=None):
    """Return the sections' rates by metre along the row. Mildew lies from 10 to 16 m."""
    config = create_machine_config(field={"prescription": prescription} if prescription else None)
    monkeypatch.setattr(
        "support.synthetic_logs.Controller", partial(Controller, field_maps=load_field_maps(config))
    )
    entries = list(generate_drive_entries(config, 16))
    directory.mkdir()
    write_maps([write_log(directory / "1.sqlite", config, entries)], directory)
    return {
        round(SPEED_M_S * at_s): [point.rate_l_ha for point in entry.sections]
        for at_s, entry in entries
        if isinstance(entry, Command)
    }


def test_previous_map_is_followed_and_rates_do_not_accumulate(tmp_path, monkeypatch):
    first_l_ha = drive_and_map(tmp_path / "1", monkeypatch)
    first_map = TaskData(tmp_path / "1")
    second_l_ha = drive_and_map(tmp_path / "2", monkeypatch, tmp_path / "1/TASKDATA")
    mapped_l_ha = first_map.get_rate_l_ha(-1.25, 13.5)
    assert mapped_l_ha > 350
    assert second_l_ha[5] == first_l_ha[5] == [200, 200]
    top_l_ha, bottom_l_ha = second_l_ha[13]
    assert mapped_l_ha <= top_l_ha <= 400
    assert bottom_l_ha == pytest.approx(mapped_l_ha * 200 / 300, abs=0.01)  # clean foliage
    second_map = TaskData(tmp_path / "2")
    assert 350 < second_map.rates_l_ha.max() <= first_map.rates_l_ha.max()
    assert (second_map.rates_l_ha <= first_map.rates_l_ha).all()
