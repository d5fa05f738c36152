#!/bin/sh
# An upgrade runs this too. For a removal, dpkg passes "remove" and rpm 0.
case $1 in remove | 0) ;; *) exit 0 ;; esac

units="nomad-bridge-cni-init.service nomad-bridge-cni-repair.timer nomad-bridge-agent.service"
# shellcheck disable=SC2086 # a list of words
if [ -z "${DPKG_ROOT-}" ] && command -v systemctl >/dev/null; then
	[ ! -d /run/systemd/system ] || systemctl stop $units || true
	systemctl --quiet disable $units || true
fi
