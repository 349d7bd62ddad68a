from support.video_logs import write_video_log


def prepare_command(command, directory, row):
    if command.startswith("review"):
        write_video_log(directory / "logs", row)
    if command.startswith("select drive.avi"):
        row.write_video(directory / "drive.avi", speed_m_s=1.0, fps=3)
