from edge.control.commands import Command, SetPoint
from edge.feed.publisher import build_online_status
from edge.feed.receiver import ReceiverStateMachine
from edge.simulation.example import create_example_config


def create_set_point(name, rate=300, flow=1.5, duty=0.5):
    on = rate > 0
    return SetPoint(
        name=name, on=on, rate_l_ha=rate, flow_l_min=flow * on, reason="clean", duty=duty
    )


def test_shut_section_falls_back_to_the_base_rate_at_the_last_speed():
    state_machine = ReceiverStateMachine()
    section = {"name": "a", "width_m": 2, "nozzle_l_min": 10}
    state_machine.status = build_online_status(create_example_config(sections=[section]), "run")
    for seq in range(4):
        fields = {"run": "run", "seq": seq, "sent_ms": 50 * seq, "valid_ms": 300, "kmh": 6}
        state_machine.receive_command(
            Command(**fields, fallback="uniform", sections=[create_set_point("a", 0)]), 50 * seq
        )
    [set_point] = state_machine.get_state(1000).sections
    assert set_point.on
    assert set_point.rate_l_ha == 300
    assert set_point.flow_l_min == 6
    assert set_point.duty == 0.6
