# Each target installs what it needs first, and says what.
.PHONY: build demo install deb tarball image packages test test-long lint

PREFIX ?= $(HOME)/.local
RAMET = $(or $(CARGO_TARGET_DIR),target)/release/ramet

# Static, because the dynamic loader would take a fifth of a clone's start.
build:
	@.ci/setup run
	cargo rustc --locked --release --package ramet --bin ramet -- -Ctarget-feature=+crt-static

demo: build
	"$(RAMET)" demo

install: build
	install -D "$(RAMET)" "$(DESTDIR)$(PREFIX)/bin/ramet"

packages: deb tarball image

deb tarball image: build
	@.ci/setup $@
	packaging/$@ "$(RAMET)" "$(dir $(RAMET))"

test:
	@.ci/setup test
	@.ci/test

# The same tests at full size: more memory, more guests and more rounds, and the release packages
# on real systems. Then some of them again, on the release build.
test-long: packages
	@.ci/setup test
	@RAMET_TEST_LONG=1 .ci/test --include-ignored
	@.ci/test-release

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS=-Dwarnings cargo doc --locked --no-deps --workspace --exclude xtask
