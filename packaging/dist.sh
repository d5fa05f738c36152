#!/bin/sh
# dist.sh NFPM VERSION: build the archives, packages and checksums into dist/.
set -eu
nfpm=$1
export VERSION="$2" CGO_ENABLED=0
name=nomad-bridge-cni
tool=nomad-bridge
root=build/dist/root
umask 022

# One commit always gives the same bytes.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

rm -rf dist build/dist
mkdir -p dist $root/opt/cni/bin $root/usr/bin

# stage DIR FILE... copies files with modes that do not depend on the checkout.
stage() {
	dir=$1
	shift
	install -D -m 644 -t "$dir" "$@"
}
# Examples stay out of /opt/cni/config, where Nomad would load them, and out of
# /usr/share/doc, which minimal images discard.
stage $root/usr/share/$name/examples conflist/*
stage $root/usr/share/$name/examples/policy policy/*
stage $root/usr/share/$name/examples/shop examples/*
stage $root/usr/share/$name/monitoring monitoring/*
stage $root/usr/lib/systemd/system packaging/systemd/*
find . -maxdepth 1 \( -name README.md -o -name CHANGELOG.md -o -name LICENSE \) -exec install -D -m 644 -t $root/usr/share/doc/$name {} +
stage $root/usr/share/doc/$name/docs docs/*.*
stage $root/usr/share/doc/$name/docs/guides docs/guides/*

completion() { mkdir -p "$root/usr/share/${3%/*}" && "bin/$1" completion "$2" >"$root/usr/share/$3"; }
for program in $name $tool; do
	completion "$program" bash "bash-completion/completions/$program"
	completion "$program" fish "fish/vendor_completions.d/$program.fish"
done

# build OS ARCH DIR PACKAGES
build() { GOOS=$1 GOARCH=$2 go build -trimpath -ldflags "-s -w -X $name/internal/model/config.Release=$VERSION" -o "$3/" "$4"; }
# archive TOP packs build/dist/TOP.
archive() { tar -C build/dist --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -czf "dist/$1.tar.gz" "$1"; }

for arch in amd64 arm64; do
	build linux $arch $root/opt/cni/bin ./cmd/...
	for program in "$root"/opt/cni/bin/*; do
		ln -sf "${program#"$root"}" $root/usr/bin/
	done
	find $root -exec touch --no-dereference --date "@$SOURCE_DATE_EPOCH" {} +
	for format in deb rpm; do
		GOARCH=$arch "$nfpm" package --config packaging/nfpm.yaml --packager $format --target dist/ >/dev/null
	done

	top=${name}_${VERSION}_linux_$arch
	mkdir "build/dist/$top"
	cp -r $root/opt/cni/bin $root/usr/share/$name/* $root/usr/share/doc/$name/* "build/dist/$top/"
	stage "build/dist/$top/systemd" packaging/systemd/* packaging/default
	install -m 755 scripts/install.sh "build/dist/$top/"
	archive "$top"
done

# The tool alone, for a machine that is no node.
for system in linux_amd64 linux_arm64 darwin_amd64 darwin_arm64 windows_amd64; do
	top=${tool}_${VERSION}_$system
	build "${system%_*}" "${system#*_}" "build/dist/$top" ./cmd/$tool
	stage "build/dist/$top" docs/tool.md
	archive "$top"
done

cd dist
sha256sum $tool* >SHA256SUMS
cat SHA256SUMS
