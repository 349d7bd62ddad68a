import subprocess
import sys

import torch
from safetensors.torch import load_file

from edge_training import loop
from edge_training.models.factory import create_model
from edge_training.recipe import Recipe

RECIPE = Recipe(
    task="classification",
    pretrained=False,
    steps=3,
    batch=4,
    sides=[64],
    checks=1,
    sets=[{"kind": "leaves"}],
)
# torchrun's own launcher, which forks here so that torch is imported only once.
SCRIPT = """
import os, sys, torch
from pathlib import Path
from safetensors.torch import save_file
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from edge_training import loop
from edge_training.models.factory import create_model
from edge_training.recipe import Recipe

def train_rank():
    recipe = Recipe.model_validate_json(sys.argv[1])
    torch.manual_seed(0)
    network = create_model(recipe, 2, pretrained=False)
    loop.train(recipe, Path(sys.argv[2]), Path("run"), network=network, save_figures=False)
    parameters = {name: value.detach().contiguous() for name, value in network.named_parameters()}
    save_file(parameters, f"rank-{os.environ['RANK']}.safetensors")

config = LaunchConfig(
    min_nodes=1, max_nodes=1, nproc_per_node=2, run_id="test", max_restarts=0, start_method="fork",
    rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1",
)
elastic_launch(config, train_rank)()
"""


def test_two_processes_average_their_gradients(drawn_sets, tmp_path):
    """Each process draws other batches, so their weights agree only if gradients are shared."""
    command = [sys.executable, "-c", SCRIPT, RECIPE.model_dump_json(), drawn_sets / "classes"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    first, second = (load_file(tmp_path / f"rank-{rank}.safetensors") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    torch.manual_seed(0)
    single = create_model(RECIPE, 2, pretrained=False)
    loop.train(RECIPE, drawn_sets / "classes", tmp_path / "one", network=single, save_figures=False)
    assert not torch.allclose(single.head.weight, first["head.weight"])
