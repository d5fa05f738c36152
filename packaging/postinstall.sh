#!/bin/sh
# The units stay disabled: installing must not change the host's network.
if [ -z "${DPKG_ROOT-}" ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi
