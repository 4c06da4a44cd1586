#!/usr/bin/env bash
# check-install.sh [OPTION...] : installs the committed hotfold from its packages and from git, and runs `tune` with each.
# The options go to `cargo install`. It compiles everything twice, so it is a check before a release, and not in CI.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

tune_with() {
  cc -O2 "$repository"/tests/programs/manual/*.c -o app
  "$1/bin/hotfold" tune app -o app.fast -- {} app
  cmp <(./app app) <(./app.fast app)
}

git clone --quiet "$repository" source
cargo package --manifest-path source/Cargo.toml --workspace --no-verify --target-dir packaged
rm -rf source
mkdir crates
for package in packaged/package/*.crate; do tar -xf "$package" -C crates; done
# The parts stand in for their published versions.
for part in crates/hotfold-[a-z]*; do
  name=$(basename "$part")
  echo "patch.crates-io.${name%-*}.path = '$work/$part'"
done > parts.toml
cargo install --path crates/hotfold-[0-9]* --config parts.toml --root from-packages "$@"
tune_with from-packages

cargo install --git "file://$repository" --locked --root from-git "$@" hotfold
tune_with from-git
