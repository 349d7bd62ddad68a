"""Runs written by earlier releases. Their `data` paths were made relative."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from edge.errors import EdgeError
from edge_training import loop
from edge_training.models.factory import create_model
from edge_training.run import RunDirectory

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
@pytest.mark.parametrize(
    ("crop", "task"), [("grape", "segmentation"), ("tomato", "classification")]
)
def test_released_settings_create_the_stored_tensors(release, crop, task):
    run = RunDirectory(FIXTURES / release / "runs" / crop)
    settings = run.read_settings()
    assert (settings.recipe.task, settings.recipe.crop) == (task, crop)
    network = create_model(settings.recipe, len(settings.classes), pretrained=False)
    shapes = {f"network/{key}": list(value.shape) for key, value in network.state_dict().items()}
    assert shapes == json.loads((run.directory / "tensor_shapes.json").read_text())


@pytest.fixture
def interrupted_run(tmp_path, drawn_sets):
    run = RunDirectory(shutil.copytree(FIXTURES / "0.2.0/runs/interrupted", tmp_path / "run"))
    stored = json.loads(run.settings_path.read_text())
    run.settings_path.write_text(json.dumps(stored | {"data": str(drawn_sets / "classes")}))
    return run


def test_interrupted_run_of_0_2_0_resumes(interrupted_run):
    settings = interrupted_run.read_settings()
    steps = []
    loop.train(
        settings.recipe,
        settings.data,
        interrupted_run.directory,
        lambda progress: steps.append(progress.step),
        save_figures=False,
    )
    assert steps == [3, 4]


def test_missing_checkpoint_tensor_is_an_error(interrupted_run):
    tensors = load_file(interrupted_run.checkpoint_path)
    del tensors["pseudo_labels/admitted"]
    save_file(tensors, interrupted_run.checkpoint_path)
    settings = interrupted_run.read_settings()
    with pytest.raises(EdgeError, match="pseudo_labels: the tensor admitted is missing"):
        loop.train(settings.recipe, settings.data, interrupted_run.directory)
