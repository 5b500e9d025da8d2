name: Windows

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  CRATES: >-
    -p ramet-snapshot -p ramet-memory -p ramet-hypervisor -p ramet-devices -p ramet-vmm
    -p ramet-probe

jobs:
  whp:
    name: Conformance on WHP
    runs-on: windows-2025
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      # probe is built from the Linux target's `core`, whatever the host.
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy --target x86_64-unknown-linux-gnu
          rustup default 1.95
      - name: Lint
        run: cargo clippy --locked --all-targets $CRATES -- -D warnings
      # On a runner without WHP these fail, and say so.
      - name: Test
        run: cargo test --locked --no-fail-fast $CRATES
      - name: Measure eager and lazy registration
        run: |
          for mib in 512 4096; do
            cargo run --locked --release -p ramet-vmm --example registration -- $mib | tee -a figures.txt
          done
          { echo '```'; cat figures.txt; echo '```'; } >> "$GITHUB_STEP_SUMMARY"
