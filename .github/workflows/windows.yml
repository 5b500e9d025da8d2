name: Windows

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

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
          rustup toolchain install 1.95 --profile minimal --target x86_64-unknown-linux-gnu
          rustup default 1.95
      # On a runner without WHP these fail, and say so.
      - name: Test
        run: cargo test-windows
      - name: Measure eager and lazy registration
        run: |
          for memory in 512M 4G; do
            cargo run --locked --release -p ramet -- demo --memory $memory | tee -a figures.txt
          done
          { echo '```'; cat figures.txt; echo '```'; } >> "$GITHUB_STEP_SUMMARY"
