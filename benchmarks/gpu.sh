#!/usr/bin/env bash
# The CUDA and bf16 tests, the checks that rounding links no units, then the speed benchmark, all on random weights.
# Needs no network and installs nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
python=${PYTHON:-python}
"$python" -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)'
"$python" -m pytest -q tests/gradients/test_{cuda,fast_path,taps}.py tests/models/test_shortcuts.py
"$python" -m pytest -q tests/gradients/test_arithmetic.py -k "thousand or (every_family and siglip)"
for size in 112 224 384; do  # attention's kernels differ with the number of tokens
    "$python" benchmarks/rounding.py --image-size $size
done
sizes=(--model siglip-b16 --image-size 224 --pairs 4096 --stock 128 256 --private 256 --opacus 64)
for tune in lora full; do
    "$python" benchmarks/speed.py "${sizes[@]}" --tune $tune "$@"
done
