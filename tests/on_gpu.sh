#!/bin/sh
# The GPU tests, then the GPU benchmarks, from the source tree. With TRITON_INTERPRET=1, a rehearsal on the CPU.
set -u
cd "$(dirname "$0")/.."
export PYTHONPATH="src${PYTHONPATH:+:$PYTHONPATH}" MXTILE_BACKEND=triton
"${PYTHON:-python}" -m pytest --noconftest -p no:cacheprovider --tb=short tests/test_gpu.py tests/test_gpu_moe.py \
    tests/test_gpu_checks.py "$@"
tests=$?
"${PYTHON:-python}" -c '
from mxtile.bench.gpu import measure

for title, facts in measure(rounds=5).items():
    print("", title, *(f"  {name}: {fact}" for name, fact in facts.items()), sep="\n")
' && exit $tests
