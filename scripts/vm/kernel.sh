#!/bin/bash
# kernel.sh DIR: unpack the distribution's kernel for boot.sh, as DIR/vmlinuz,
# DIR/lib/modules and DIR/initramfs, which can mount the host's files.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
dir=$1
scripts=$(dirname "$0")/..

if [[ $(uname -m) != x86_64 ]]; then
	echo "The VM lane runs this machine's programs under an amd64 kernel, so it needs an amd64 machine." >&2
	exit 1
fi

# The first is Debian's name, the second Ubuntu's. Cloud kernels lack 9p.
depends() { apt-cache depends --important "$@" 2>/dev/null | awk '$1 == "Depends:" && $2 ~ /^linux-(image|modules|binary)-/ { print $2 }' || true; }
current() {
	local direct
	mapfile -t direct < <(depends linux-image-amd64 | grep . || depends linux-image-generic)
	((${#direct[@]} == 0)) || { printf '%s\n' "${direct[@]}" && depends "${direct[@]}"; } | sort -u
}
# Mirrors drop old kernels, so stale lists name a package that is gone.
unpack() {
	local packages
	mapfile -t packages < <(current)
	((${#packages[@]})) && "$scripts/unpack.sh" "$dir" "${packages[@]}"
}
unpack || { "$scripts/apt.sh" check && unpack; } || {
	echo "apt offers neither linux-image-amd64 nor linux-image-generic." >&2
	exit 1
}

[[ -d $dir/lib ]] || ln -s usr/lib "$dir/lib"
release=$(basename "$dir"/lib/modules/*)
depmod --basedir "$dir" "$release"

# Numbered, because init loads them in the order of their names.
mkdir -p "$dir/initramfs/modules"
number=10
modprobe --dirname "$dir" --set-version "$release" --show-depends --all virtio_pci 9pnet_virtio 9p overlay |
	while read -r verb module _; do
		name=${module##*/}
		name=${name%%.*}
		if [[ $verb != insmod ]] || compgen -G "$dir/initramfs/modules/??-$name.ko" >/dev/null; then
			continue
		fi
		case $module in
		*.xz) xz -dc "$module" ;;
		*.zst) zstd -dc "$module" ;;
		*) cat "$module" ;;
		esac >"$dir/initramfs/modules/$((number++))-$name.ko"
	done

# The machine's own busybox may need shared libraries.
"$scripts/unpack.sh" "$dir/busybox" busybox-static
find "$dir/busybox" -type f -path '*/bin/busybox' -exec cp {} "$dir/initramfs/" \;

# Last, since make takes it as proof of the rest.
cp "$dir"/boot/vmlinuz-* "$dir/vmlinuz"
