name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

# Set the repository's variable TORCH_INDEX to PyTorch's index of CPU builds, which saves gigabytes of downloads.
jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: python:3.11-bookworm
      # Some tests mount a small disk, and buildah needs namespaces of its own.
      options: --privileged --init
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false
      - run: bash .ci/run

  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda]
    env:
      TARGET: ${{ matrix.target }}
      TORCH_INDEX: ${{ vars.TORCH_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA toolkit
        if: matrix.target == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - name: Build the image
        run: docker build --target "$TARGET" --build-arg TORCH_INDEX --build-arg MAX_JOBS=2 --tag blockport .
      - name: Convert and verify the example in it
        run: >
          docker run --rm --volume "$PWD/examples:/examples:ro" blockport
          convert /examples/legacy-hybrid /data/out --to fast-llm --dtype bfloat16 --verify
