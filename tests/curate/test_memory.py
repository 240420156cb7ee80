import shutil
import subprocess
import sys

from prep import build_dataset
from scripts.benchmarks.tables import repeat_first_shard
from tests.built import write_manifest
from tests.media import write_video

# A process's peak only rises, so the last figure is above the one before by what the further shards cost.
# The first run only warms up: a repeat of it raises the peak by 15 MB.
PEAKS = """
import re, sys
from tests.commands import prep_here
for turn, out in enumerate(sys.argv[1:]):
    prep_here("report", out, "--samples", 1)
    prep_here("select", out, f"{out}-{turn}", "--where", "motion >= 0", "--dedup")
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_a_shard_costs_report_and_select_a_few_kilobytes(tmp_path, pytestconfig):
    few, many = tmp_path / "few", tmp_path / "many"
    manifest = write_manifest(tmp_path / "m.csv", [(write_video(tmp_path / "a.mp4", 2), "a")])
    build_dataset(manifest, few, size=16, frames=2, workers=1)
    repeat_first_shard(shutil.copytree(few, many), 700)
    repeat_first_shard(few, 100)
    peaks = subprocess.check_output([sys.executable, "-c", PEAKS, few, few, many], cwd=pytestconfig.rootpath)
    _, first, second = map(int, peaks.split())
    assert (second - first) / (700 - 100) < 40  # kB a shard, of which most is the allocators' slack
