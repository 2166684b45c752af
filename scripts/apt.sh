# shellcheck shell=sh
# Installs Debian packages for the set-up scripts, which source this file.

has() { command -v "$1" >/dev/null 2>&1; }

is_root() { [ "$(id -u)" = 0 ]; }

# Never asks for a password: a build must not hang on a prompt.
may_install_with_apt() { has apt-get && { is_root || { has sudo && sudo -n true 2>/dev/null; }; }; }

as_root() { if is_root; then "$@"; else sudo -n "$@"; fi; }

apt_install() { as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"; }

# apt_unpack FOLDER PACKAGE...: with no privilege, unpacks packages and their missing dependencies under FOLDER.
# The package lists are its own, as the machine's may be empty and only root can update them.
apt_unpack() (
    folder=$1
    shift
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$folder" "$work/lists/partial" "$work/archives/partial"
    options="-qq -o Dir::State::Lists=$work/lists -o Dir::Cache=$work -o Debug::NoLocking=1"
    if is_root; then chmod 755 "$work"; fi # apt downloads as its own user.
    # shellcheck disable=SC2086  # A list of options.
    apt-get $options update && apt-get $options install --download-only --reinstall --no-install-recommends -y "$@" ||
        exit 1
    for package in "$work"/archives/*.deb; do dpkg-deb --extract "$package" "$folder" || exit 1; done
)
