import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from edge.cli import build_app
from edge.synthetic.rows import RowLayout, SyntheticRow


@pytest.fixture(autouse=True)
def isolate_caches(tmp_path_factory, monkeypatch):
    cache_directory = tmp_path_factory.getbasetemp() / "cache"
    for module in ("teachers", "data.duplicate_index"):
        monkeypatch.setattr(f"edge_training.{module}.user_cache_path", lambda _: cache_directory)


@pytest.fixture
def invoke_edge():
    """Run a command in this process, which has imported torch already, and return its stdout."""

    def invoke_command(name, *arguments):
        command_line = [name, *map(str, arguments)]
        result = CliRunner().invoke(build_app(name), command_line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke_command


@pytest.fixture(scope="session")
def drawn_sets(tmp_path_factory):
    """Drawn leaves in class directories, where the diseased are red, and again with masks."""
    root = tmp_path_factory.mktemp("photos")
    for label, mildew in (("healthy", ()), ("spotted", ((0, 2),))):
        image, mask = SyntheticRow(RowLayout(1.0, mildew=mildew)).render_view(0)
        for index in range(18):
            split = "train" if index < 12 else "val" if index < 15 else "test"
            top = 30 + 100 * (index % 2)
            left = 60 * (index // 2)
            crop = np.s_[top : top + 96, left : left + 96]
            for path, array in (
                (
                    f"classes/{split}/{label}/{index}.png",
                    image[..., [0, 2, 1]] if mildew else image,
                ),
                (f"masked/{split}/images/{label}{index}.png", image),
                (f"masked/{split}/masks/{label}{index}.png", mask),
            ):
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(root / path), array[crop])
    return root
