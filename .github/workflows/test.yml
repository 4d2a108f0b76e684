name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  quick:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.10", "3.11"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/test

  # Slurm, PostgreSQL, Chromium and QEMU come from Debian, and Kubernetes and Helm from conda-forge.
  # Namespaces and cgroups need the privilege.
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: python:3.11-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # a test upgrades from the first release
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
