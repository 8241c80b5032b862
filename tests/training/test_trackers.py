import os
import subprocess
import sys


def test_trackers_receive_metrics_but_no_text_path_or_command_line(tmp_path):
    """The command runs in a process of its own, because wandb reads `sys.argv` and the real stdout and stderr."""
    working_directory = tmp_path / "secret_directory"
    working_directory.mkdir()
    rows = [f"patient {index} has a secret_diagnosis" for index in range(100)]
    (working_directory / "secret_file.txt").write_text("\n".join(rows))
    environment = os.environ | {
        "WANDB_MODE": "offline",
        "WANDB_CONSOLE": "wrap",
        "WANDB_SAVE_CODE": "true",
        "WANDB_HOST": "secret_host",
        "WANDB_DOCKER": "secret_image",
        "SLURM_JOB_NAME": "secret_job",
    }
    arguments = ["train", "secret_file.txt", "--out", "secret_output", "--steps", "2", "--device", "cpu"]
    arguments += ["--set", "networks.denoiser.width=32", "--log-with", "wandb", "--log-with", "tensorboard"]

    process = subprocess.run(
        [sys.executable, "-m", "unmask", *arguments], cwd=working_directory, env=environment, capture_output=True
    )

    assert process.returncode == 0, process.stderr
    logs = working_directory / "secret_output" / "logs"
    # `wandb sync` uploads the transaction log and the contents of files/.
    [transaction_log] = logs.glob("wandb/offline-run-*/*.wandb")
    assert list(transaction_log.with_name("files").rglob("*")) == []
    tensorboard_files = [file for file in (logs / "unmask").rglob("*") if file.is_file()]
    for files in ([transaction_log], tensorboard_files):
        content = b"".join(file.read_bytes() for file in files)
        assert b"denoise/held_out" in content
        for private_text in ("secret", "patient", "--steps", sys.prefix):
            assert private_text.encode() not in content
