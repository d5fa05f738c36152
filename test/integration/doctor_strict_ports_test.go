package integration

import (
	"fmt"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// strictFirewalld has, for each of firewalld's backends, the rules by which release 2.3.1
// treats translated connections under StrictForwardPorts=yes. The release in the hosts lane
// is older than that setting.
var strictFirewalld = map[string]struct{ rules, forwardPort, clear string }{
	"nftables": {
		rules: `for hook in forward output; do
			chain=filter_$(echo $hook | tr a-z A-Z)
			nft "table inet firewalld {
				chain ${chain}_dnat { reject with icmpx admin-prohibited; }
				chain $chain { type filter hook $hook priority 10; ct state established,related accept; ct status dnat jump ${chain}_dnat; }
			}"
		done`,
		forwardPort: `for chain in FORWARD OUTPUT; do nft insert rule inet firewalld filter_${chain}_dnat meta l4proto '{ tcp, udp }' ct original proto-dst 8081 accept; done`,
		clear:       "nft delete table inet firewalld",
	},
	"iptables": {
		rules: `for chain in FORWARD OUTPUT; do
			iptables -N ${chain}_dnat
			iptables -A ${chain}_dnat -j REJECT
			iptables -I $chain -m conntrack --ctstate DNAT -j ${chain}_dnat
			iptables -I $chain -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
		done`,
		forwardPort: `for chain in FORWARD OUTPUT; do iptables -I ${chain}_dnat -m conntrack --ctorigdstport 8081 -j ACCEPT; done`,
		clear:       "iptables -F; iptables -X",
	},
}

func TestDoctorOnStrictForwardPorts(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.PrivateEtc()
		n := h.Network("apps")
		c := n.Add(h.Container("web", 8080))
		forwarded := n.Add(h.Container("forwarded", 8081))
		h.Sh("rm -f /etc/firewalld")
		for _, firewalld := range strictFirewalld {
			h.Write("/etc/firewalld/firewalld.conf", "# StrictForwardPorts\nDefaultZone=public\nStrictForwardPorts = yes\n", 0o644)
			// A reload takes the rules away only if the setting is off.
			h.Write("/run/lab/bin/firewall-cmd", "#!/bin/sh -e\n[ \"$*\" = --reload ]\ngrep -qx StrictForwardPorts=no /etc/firewalld/firewalld.conf\n"+firewalld.clear, 0o755)
			h.Sh(firewalld.rules + "\n" + firewalld.forwardPort)
			h.LAN.Misses(lab.HostV4, 8080)
			h.Misses(lab.HostV4, 8080)
			answers(h, 8081, forwarded)
			// No daemon stands behind these rules, which is a finding of its own.
			lacks(h, fmt.Sprint(examine(h, "--port", "8081").Findings), "_dnat")

			d := examine(h)
			outside := d.has("error", "forward-dropped", "FORWARD_dnat", "(firewalld's StrictForwardPorts)", "host port 8080/tcp", "Docker")
			own := d.has("error", "host-blocked", "OUTPUT_dnat", "(firewalld's StrictForwardPorts)", "8080/tcp of container web")
			equal(h, "the fix for the host's own clients", own.Fix, outside.Fix)
			cure(h, outside)
			answers(h, 8080, c)
			equal(h, "firewalld.conf", h.Sh("cat /etc/firewalld/firewalld.conf"), "# StrictForwardPorts\nDefaultZone=public\nStrictForwardPorts=no\n")
		}
	})
}
