import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder


def test_the_wheel_answers_offline_outside_the_checkout(tmp_path):
    [wheel] = WheelBuilder(str(Path(__file__).parents[1])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
        for model in ("tiny", "tiny-base"):
            assert 0 < sum(f.file_size for f in archive.infolist() if f"assets/{model}/" in f.filename) <= 8e6
        assert 1e6 < sum(f.file_size for f in archive.infolist() if "-drafter/" in f.filename) <= 40e6

    question = "Sam has 30 stamps. He loses 12. Then he doubles his stamps. How many stamps does he have now?"
    # -m prefers the working folder.
    command = [sys.executable, "-m", "redraft", "generate", "--model", "tiny", question]
    answer = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, text=True
    )
    assert answer.endswith("The answer is 36.\n")
