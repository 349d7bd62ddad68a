import cv2


def prepare_command(command, directory, row):
    if "drive.mp4" in command:
        frame_bgr = row.render_view(3.2)[0]
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        writer = cv2.VideoWriter(str(directory / "drive.mp4"), codec, 5, frame_bgr.shape[1::-1])
        for _ in range(4):
            writer.write(frame_bgr)
        writer.release()
