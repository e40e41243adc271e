name: Wheels

# Builds and tests every wheel. For a published release, it also attaches them and the sdist.
on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    name: ${{ matrix.libc }} ${{ matrix.arch }}
    runs-on: ${{ startsWith(matrix.arch, 'a') && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    # On i686 and armv7l, the tests of each CPython first compile numpy.
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        arch: [x86_64, i686, aarch64, armv7l]
        libc: [manylinux, musllinux]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install 'cibuildwheel==4.*' pyelftools
      - run: cibuildwheel --platform linux --archs ${{ matrix.arch }} --output-dir dist
        env:
          CIBW_BUILD: cp3*-${{ matrix.libc }}_*
      - run: python ci/platforms/check_wheel.py dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.libc }}-${{ matrix.arch }}
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  attach:
    if: github.event_name == 'release'
    needs: [wheels, sdist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release upload "$TAG" dist/* --clobber --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
          TAG: ${{ github.event.release.tag_name }}
