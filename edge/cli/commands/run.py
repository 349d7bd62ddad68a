"""`edge run`."""

from __future__ import annotations

import signal
from typing import Annotated

import typer

from edge.cli import options


def run_command(
    config: options.ConfigFile = options.DEFAULT_CONFIG,
    job: Annotated[
        str | None,
        typer.Option(help="Start with this job of the config, not the last one selected."),
    ] = None,
) -> None:
    """Run the daemon: cameras in, sprayer commands out over MQTT."""
    from edge.config import get_default_bundle_path, read_config
    from edge.daemon.loop import Daemon

    daemon = Daemon(read_config(config), job=job, deploy_path=get_default_bundle_path(config))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: daemon.stop())
    summary = daemon.run()
    for camera, frame_count in summary.frames.items():
        counts = f"{frame_count} frames, {summary.dropped[camera]} dropped"
        if skipped_count := summary.skipped[camera]:
            counts += f", {skipped_count} skipped as not needed"
        typer.echo(f"Camera {camera}: {counts}.")
