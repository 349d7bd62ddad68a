from support.colour_bundles import write_class_images, write_classifier
from support.processes import run_edge, write_config

from edge.control.product import TREATED, apply_product
from edge.field.recorded import open_log
from edge.synthetic.rows import RowLayout, SyntheticRow
from edge_calibration.adapting import adapt_bundle


def test_new_crop_bundle_drives_the_daemon(tmp_path):
    write_class_images(tmp_path / "labelled", "corn_healthy", range(3), "purple_spot")
    write_class_images(tmp_path / "labelled", "corn_smut", range(3), "healthy")  # green foliage
    parent = write_classifier(tmp_path)
    adapt_bundle(tmp_path / "labelled", tmp_path / "corn", bundle=parent, new_crop=True)
    SyntheticRow(RowLayout(2.5)).write_video(tmp_path / "row.avi", 1.5)
    top = 'bundle = "corn"\nproduct = { treats = ["corn_smut"] }'
    result = run_edge("run", "--config", write_config(tmp_path, "row.avi", crop="tomato", top=top))
    assert result.returncode == 0, result.stderr
    with open_log(tmp_path / "logs/000001.sqlite") as log:
        frames = [frame for _, frame in log.iter_entries("ClassEvidence")]
        treated_fractions = [
            apply_product(frame, log.config.product).evidence[..., TREATED].mean()
            for frame in frames
        ]
    assert min(treated_fractions) > 0.2
