"""Measures how the cost of reading a model grows with its shards, in CPU time.

python benchmarks/shards.py
"""

import sys
import tempfile
import time
from pathlib import Path

from preflight.facts.request import Environ
from preflight.model.locate import locate
from preflight.model.settings import HubSettings

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.storage import write_model

TENSORS = 24  # in a shard, as in Llama 3.1 70B
REPEATS = 20


def cost(shards):
    """The least of several readings."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model"), shards, TENSORS)
        times = []
        for _ in range(REPEATS):
            start = time.process_time()
            files = locate("model", HubSettings(Environ(cwd=Path(folder))))
            times.append(time.process_time() - start)
            assert len(files.model.shards) == shards
    return min(times)


if __name__ == "__main__":
    few, many = cost(30), cost(300)
    print(f"30 shards: {few * 1000:.1f} ms\n300 shards: {many * 1000:.1f} ms\nratio: {many / few:.1f}")
