"""Peak resident memory of default training on `news` and on ten times as much, and of sampling ModernBERT-base."""

import argparse
import gzip
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from common import describe_machine, header, row


def measure(title: str, *arguments: object, validations: int | None = None) -> None:
    command = [sys.executable, "-m", "unmask", *map(str, arguments), "--device", "cpu"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    seen = 0
    for line in process.stderr:
        print(line, end="", file=sys.stderr)
        seen += "nats/token" in line
        if "nats/token" in line and seen == validations:
            process.send_signal(signal.SIGINT)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == (130 if validations else 0), f"{command} failed"
    row(title, f"{usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024) / 1e9:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, help="keep the model of `news` here")
    parser.add_argument("--validations", type=int, help="stop the large run after this many")
    arguments = parser.parse_args()
    news = arguments.data / "news" / "train.txt.gz"
    describe_machine()
    header("Job", "Peak (GB)")
    with tempfile.TemporaryDirectory() as scratch:
        measure("Training on news", "train", news, "--out", arguments.out or Path(scratch, "small"))
        large = Path(scratch, "large.txt")
        with large.open("wb") as file:
            for copy in range(10):
                with gzip.open(news) as lines:
                    file.writelines(b"%d %s" % (copy, line) for line in lines)
        measure("Ten times that", "train", large, "--out", Path(scratch, "large"), validations=arguments.validations)
    sample = "generate", "-n", 32, "--length", 128, "--steps", 2, "--order", "entropy"
    measure("ModernBERT-base, 32 rows of 128 tokens", *sample)


if __name__ == "__main__":
    main()
