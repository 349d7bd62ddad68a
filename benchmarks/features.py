"""Time each feature through each interface, on a usual input and on ten times as much.

python benchmarks/features.py [TEXT ...]   # only the features whose name contains a TEXT
"""

from __future__ import annotations

import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

import psutil
from inputs import InputFactory
from reporting import report_table
from support.processes import start_process, wait_until
from timing import EDGE, ResourceUsage, measure_process

GRAPE_NANO = ("--bundle", "grape-nano")
TOMATO_NANO = ("--bundle", "tomato-nano")
PAGE_TIMEOUT_S = 300


@dataclass(frozen=True)
class FeatureBenchmark:
    name: str
    usual_size: int
    unit: str
    measure: Callable[[int], ResourceUsage]  # takes the input's size


def measure_command(*arguments: object) -> ResourceUsage:
    return measure_process([*EDGE, *arguments])


def measure_api(function_name: str, directory: Path, bundle: str) -> ResourceUsage:
    code = f"import edge; list(edge.{function_name}({str(directory)!r}, bundle={bundle!r}))"
    return measure_process([sys.executable, "-c", code])


def measure_page(arguments: Sequence[object], resources: Sequence[str]) -> ResourceUsage:
    """Measure a page's command from its start until it has served `resources`."""
    started_s = time.perf_counter()
    with start_process([*EDGE, *arguments, "--no-browser"]) as process:
        wait_until(lambda: process.has_output("http://"), PAGE_TIMEOUT_S)
        url = re.search(r"http://\S+", "".join(process.lines))[0]
        for resource in resources:
            with urlopen(url + resource) as response:
                response.read()
        server = psutil.Process(process.pid)
        peak_kb = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
        cpu_s = sum(server.cpu_times()[:2])
        return ResourceUsage(
            time.perf_counter() - started_s, cpu_s, round(1024 * int(peak_kb) / 1e6)
        )


def list_features(inputs: InputFactory) -> list[FeatureBenchmark]:
    """A feature runs its default starter, unless its name gives another."""
    small = inputs.write_small_photos
    phone = inputs.write_phone_photos
    output = inputs.create_output_path
    label_resources = ("images", "image?name=0.jpg", "label?name=0.jpg")
    return [
        FeatureBenchmark(
            "`edge diagnose`", 2, "photos", lambda size: measure_command("diagnose", small(size))
        ),
        FeatureBenchmark(
            "`edge diagnose`, nano", 100, "photos",
            lambda size: measure_command("diagnose", small(size), *TOMATO_NANO, "--json"),
        ),
        FeatureBenchmark(
            "`edge.diagnose`, nano", 100, "photos",
            lambda size: measure_api("diagnose", small(size), "tomato-nano"),
        ),
        FeatureBenchmark(
            "`edge grade`", 1, "phone photo", lambda size: measure_command("grade", phone(size))
        ),
        FeatureBenchmark(
            "`edge grade --overlay`, nano", 2, "phone photos",
            lambda size: measure_command("grade", phone(size), *GRAPE_NANO, "--overlay", output()),
        ),
        FeatureBenchmark(
            "`edge.grade`, nano", 2, "phone photos",
            lambda size: measure_api("grade", phone(size), "grape-nano"),
        ),
        FeatureBenchmark(
            "`edge grade --canopy`, nano", 2, "s of video",
            lambda size: measure_command(
                "grade", "--canopy", inputs.write_video(size), *GRAPE_NANO
            ),
        ),
        FeatureBenchmark(
            "`edge evaluate`, nano", 50, "photos",
            lambda size: measure_command("evaluate", inputs.write_class_set(size), *TOMATO_NANO),
        ),
        FeatureBenchmark(
            "`edge compare`, nano", 50, "photos",
            lambda size: measure_command(
                "compare", "tomato-nano", "tomato-nano", inputs.write_class_set(size)
            ),
        ),
        FeatureBenchmark(
            "`edge select`, nano", 100, "photos",
            lambda size: measure_command(
                "select", small(size), *TOMATO_NANO, "--out", output(".csv")
            ),
        ),
        FeatureBenchmark(
            "`edge adapt`, nano", 50, "unlabelled photos",
            lambda size: measure_command(
                "adapt", inputs.write_class_set(50), "--unlabelled", small(size), "--new-crop",
                *TOMATO_NANO, "--out", output(),
            ),
        ),
        FeatureBenchmark(
            "`edge convert`, nano", 2, "photos",
            lambda size: measure_command(
                "convert", small(size), "--to", "coco", *GRAPE_NANO, "--out", output()
            ),
        ),
        FeatureBenchmark(
            "`edge label`, to the first mask", 100, "phone photos",
            lambda size: measure_page(["label", phone(size)], label_resources),
        ),
        FeatureBenchmark(
            "`edge trial`", 1000, "leaves",
            lambda size: measure_command("trial", inputs.write_scores(size), "--control", "0"),
        ),
        FeatureBenchmark(
            "`edge simulate --example-field`", 30, "m",
            lambda size: measure_command("simulate", "--example-field", "--length-m", size),
        ),
        FeatureBenchmark(
            "`edge replay`", 1, "minute",
            lambda size: measure_command("replay", inputs.write_log(size), "--base-l-ha", 320),
        ),
        FeatureBenchmark(
            "`edge review`, to the timeline", 10, "minutes",
            lambda size: measure_page(
                ["review", inputs.write_log(size), "--out", output()], ["drive"]
            ),
        ),
        FeatureBenchmark(
            "`edge map`", 10, "minutes",
            lambda size: measure_command("map", inputs.write_log(size), "--out", output()),
        ),
    ]  # fmt: skip


def measure_features(features: Sequence[FeatureBenchmark]) -> Iterator[dict[str, object]]:
    for feature in features:
        usual = feature.measure(feature.usual_size)
        tenfold = feature.measure(10 * feature.usual_size)
        yield {
            "feature": feature.name,
            "input": f"{feature.usual_size} {feature.unit}",
            "s": usual.wall_s,
            "MB": usual.peak_mb,
            "×10, s": tenfold.wall_s,
            "×10, CPU s": tenfold.cpu_s,
            "×10, MB": tenfold.peak_mb,
        }


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        features = list_features(InputFactory(Path(directory)))
        texts = sys.argv[1:] or [""]
        selected = [feature for feature in features if any(text in feature.name for text in texts)]
        report_table(measure_features(selected))


if __name__ == "__main__":
    main()
