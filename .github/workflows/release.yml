# Builds a wheel and an archive for each system, and attaches them to a draft release of the pushed tag.
#
# UNTESTED: this workflow has never run on GitHub. It passes actionlint, and its maturin build and
# scripts/package-wheel have run on x86-64 Linux, outside the manylinux container.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    # Each is built on its own architecture, so that the binary can be run before it is packed.
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      # On Linux the binary and its probe library are built against glibc 2.28, so both load wherever vLLM does.
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --out dist
      - run: |
          mkdir packed
          cp dist/*.whl packed
          scripts/package-wheel packed/*.whl
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.target }}
          path: packed

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          merge-multiple: true
      - run: |
          sha256sum abreast-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes abreast-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
