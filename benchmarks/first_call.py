"""How long the first call takes with an empty kernel cache: `python -m benchmarks.first_call`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

_SCRIPT = """
import time, numpy, cupy, cupy_losses as cl
shape = {shape}
logits = cupy.asarray(numpy.ones(shape, "float32"))
labels = cupy.asarray(numpy.zeros(shape[:1] + shape[2:], "int64"))
start = time.perf_counter()
cl.value_and_grad(cl.cross_entropy)(logits, labels)
cupy.cuda.Device().synchronize()
print(f"{{time.perf_counter() - start:.2f}}", end="")
"""


def main() -> None:
    print("| float32 logits | empty cache, s | cached on disk, s |\n|---|--:|--:|")
    for shape in ((64, 50257), (256, 10), (2, 150, 64, 64)):
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            command = [sys.executable, "-c", _SCRIPT.format(shape=shape)]
            times = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
        print("|", " | ".join(["x".join(map(str, shape)), *times]), "|")


if __name__ == "__main__":
    main()
