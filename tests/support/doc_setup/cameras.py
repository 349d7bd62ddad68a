import cv2
import numpy as np
from support.doc_setup.setup import write_drive_video
from support.processes import write_config

CAMERA_MATRIX = np.array([[500.0, 0, 320], [0, 500, 240], [0, 0, 1]])
BOARD_POSITIONS = [(0, 0), (-1, -1), (1, -1), (1, 1), (-1, 1), (0, 1), (1, 0)]


def write_board_photos(directory):
    """Write views of the printed board, as a camera with no distortion sees it."""
    board = cv2.imread(str(directory / "board.png"))
    board = cv2.resize(board, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    centre = (board.shape[1] / 2, board.shape[0] / 2, 0)
    rng = np.random.default_rng(0)
    (directory / "boards").mkdir()
    for index, (x, y) in enumerate(BOARD_POSITIONS):
        rotation = cv2.Rodrigues(rng.normal(0, 0.3, 3))[0]
        translation = (230 * x, 150 * y, 900) - rotation @ centre
        homography = CAMERA_MATRIX @ np.column_stack([rotation[:, :2], translation])
        view = cv2.warpPerspective(board, homography, (640, 480), borderValue=(255, 255, 255))
        cv2.imwrite(str(directory / f"boards/{index}.png"), view)


def prepare_command(command, directory, row):
    write_config(directory, "drive.mp4")
    if "--board" in command:
        write_board_photos(directory)
    if "--drive" in command:
        write_drive_video(directory, row)
