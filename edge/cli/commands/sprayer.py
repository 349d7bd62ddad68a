"""`edge sprayer`."""

from __future__ import annotations

import json
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from edge.cli import options
from edge.errors import EdgeError, format_validation_error

if TYPE_CHECKING:
    from edge.config import Mqtt
    from edge.feed.receiver import Output, SprayerState


def run_command(
    config: Annotated[
        Path | None, typer.Option(help="A config to take the device and the broker from.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="By default sprayer-1.")] = None,
    url: Annotated[str | None, typer.Option(help="By default mqtt://127.0.0.1:1883.")] = None,
    uniform_l_ha: Annotated[
        float | None, typer.Option(min=1, help="The fallback rate; by default the daemon's base.")
    ] = None,
    max_l_ha: Annotated[float | None, typer.Option(min=1, help="Refuse higher rates.")] = None,
    as_json: options.Json = False,
    pwm: Annotated[
        list[str] | None, typer.Option(help="SECTION=PIN, once for each section.")
    ] = None,
    pwm_hz: Annotated[int, typer.Option(help="The nozzles' frequency.", min=1, max=100)] = 10,
    agopengps: Annotated[str | None, typer.Option(help="HOST[:PORT] of a rate module.")] = None,
    pulses_per_l: Annotated[
        float | None, typer.Option(help="The pulses per litre of its flow meter.", min=0.001)
    ] = None,
    module: Annotated[int, typer.Option(help="Its module number.", min=0, max=15)] = 0,
    valve: Annotated[
        Literal["standard", "combo_close", "motor"], typer.Option(help="Its control type.")
    ] = "standard",
    master_pin: Annotated[str | None, typer.Option(help="The master switch, to ground.")] = None,
    master_wired: Annotated[
        bool,
        typer.Option("--master-wired", help="The master switch cuts the valves' power itself."),
    ] = False,
) -> None:
    """The reference receiver: shows each section's rate, and falls back when commands stop."""
    from edge.feed.agopengps import PORT, AgOpenGps, RateModule
    from edge.feed.receiver import Sprayer

    if (pwm or agopengps) and not (master_pin or master_wired):
        raise EdgeError(
            "valves open only under a master switch: give --master-pin or --master-wired"
        )
    device, mqtt = resolve_endpoint(config, device, url)
    pins = _parse_pins(pwm or [])
    outputs: list[Output] = []
    if agopengps:
        host, _, port = agopengps.partition(":")
        if pulses_per_l is None or (port and not (port.isdecimal() and int(port) < 65536)):
            raise EdgeError("--agopengps takes HOST or HOST:PORT, and needs --pulses-per-l")
        outputs.append(
            AgOpenGps(RateModule(host, pulses_per_l, int(port or PORT), module, valve=valve))
        )

    stop = threading.Event()
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        stop_signals.append(signal.SIGHUP)  # a dropped SSH session must not leave a valve open
    for signal_number in stop_signals:
        signal.signal(signal_number, lambda *_: stop.set())
    with ExitStack() as stack:
        master_switch = None
        if pins or master_pin:
            from edge.feed import gpio

            if pins:
                outputs.append(stack.enter_context(closing(gpio.PwmValves(pins, pwm_hz))))
            if master_pin:
                master_switch = stack.enter_context(closing(gpio.open_master_switch(master_pin)))
        receiver = Sprayer(
            device,
            mqtt,
            outputs,
            uniform_l_ha=uniform_l_ha,
            max_l_ha=max_l_ha,
            master=master_switch.is_active if master_switch else lambda: True,
            report=bool(outputs),
        )
        stack.enter_context(receiver)
        show_state = stack.enter_context(open_display(as_json))
        while not stop.wait(0.02):  # on this thread, so that a blocked terminal delays no valve
            receiver.check()
            show_state(receiver.spraying)


def _parse_pins(assignments: list[str]) -> dict[str, str]:
    pins = {}
    for assignment in assignments:
        section, _, pin = assignment.rpartition("=")
        if not (section and pin):
            raise EdgeError(f"--pwm takes SECTION=PIN, not {assignment!r}")
        if section in pins:
            raise EdgeError(f"--pwm gives the section {section} two pins")
        pins[section] = pin
    return pins


@contextmanager
def open_display(as_json: bool = False) -> Iterator[Callable[[SprayerState], None]]:
    """Yield a function that shows a state: as a live table on a terminal, else as a line."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console()
    last_state = None
    live = (
        Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else None
    )

    def show_state(state: SprayerState) -> None:
        nonlocal last_state
        if state == last_state:
            return
        last_state = state
        if as_json:
            sections = [set_point.model_dump(exclude_none=True) for set_point in state.sections]
            record = {
                "state": state.state,
                "sections": sections,
                "master": state.master,
                "alarm": state.alarm,
            }
            print(json.dumps(record), flush=True)
        elif live:
            style = "bold red" if state.alarm else ""
            live.update(Text("\n".join(_format_lines(state, bars=True)), style), refresh=True)
        else:
            print(" | ".join(_format_lines(state, bars=False)), flush=True)

    if live is None:
        yield show_state
    else:
        with live:
            yield show_state


def _format_lines(state: SprayerState, bars: bool) -> Iterator[str]:
    from edge.cli.output import escape_unprintable

    headline = f"ALARM: no valid command, fallback {state.state}" if state.alarm else None
    yield (headline or state.state) + ("" if state.master else ", master switch off")
    width = max((len(set_point.name) for set_point in state.sections), default=0)
    for set_point in state.sections:
        yield (
            f"{escape_unprintable(set_point.name):{width}} {set_point.rate_l_ha:4.0f} L/ha "
            f"{set_point.flow_l_min:5.2f} L/min {set_point.reason:12}"
            + (" " + "█" * min(round(set_point.rate_l_ha / 20), 30) if bars else "")
        )


def resolve_endpoint(config: Path | None, device: str | None, url: str | None) -> tuple[str, Mqtt]:
    from pydantic import ValidationError

    from edge.config import Endpoint
    from edge.files.toml import read_toml

    endpoint = read_toml(config, Endpoint) if config else Endpoint(device="sprayer-1")
    mqtt = endpoint.mqtt.model_dump() | ({"url": url} if url else {})
    try:
        endpoint = Endpoint.model_validate({"device": device or endpoint.device, "mqtt": mqtt})
    except ValidationError as error:
        raise EdgeError(format_validation_error(error)) from error
    return endpoint.device, endpoint.mqtt
