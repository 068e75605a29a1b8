name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Lint and test
        run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # a second copy of PyTorch's CUDA libraries could fill the runner's disk
      - name: Build the wheel
        run: python -m pip wheel --no-deps --wheel-dir dist .
      - uses: actions/upload-artifact@v5
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error
