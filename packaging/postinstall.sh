#!/bin/sh
# The units stay disabled: installing must not change the host's network.
if [ -z "${DPKG_ROOT-}" ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
	# An agent of the earlier release would undo the rules that this one writes.
	systemctl --no-block try-restart nomad-bridge-agent.service || true
fi
