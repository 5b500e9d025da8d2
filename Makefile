# Each target installs what it needs first, and says what.
.PHONY: demo test test-long lint

demo:
	@.ci/setup run
	cargo run --locked --release --package ramet -- demo

test:
	@.ci/setup test
	@.ci/test

# The same tests at full size: more memory, more guests and more rounds.
test-long:
	@.ci/setup test
	@RAMET_TEST_LONG=1 .ci/test -- --include-ignored

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
