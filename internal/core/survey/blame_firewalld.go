package survey

import (
	"net/netip"

	"nomad-bridge-cni/internal/host/trace"
)

// isStrictForwardPorts reports whether the stop is in a chain that firewalld has only under
// StrictForwardPorts=yes. There it rejects every translated connection, before any zone is
// looked at, unless one of its own forward ports has that host port.
func isStrictForwardPorts(stop trace.Stop) bool {
	if stop.Ruleset != nil {
		chain := stop.Fate.Chain
		return chain.Table == "filter" && (chain.Name == "FORWARD_dnat" || chain.Name == "OUTPUT_dnat")
	}
	chain := stop.Drop.Chain
	return stop.Drop.Table == "inet firewalld" && (chain == "filter_FORWARD_dnat" || chain == "filter_OUTPUT_dnat")
}

// strictForwardPortsFix turns the setting off, for which firewall-cmd has no option. A forward
// port in firewalld would name one container's address, and fail with the next allocation.
func strictForwardPortsFix() string {
	const edit = `sed -i --follow-symlinks 's/^[[:space:]]*StrictForwardPorts[[:space:]]*=.*/StrictForwardPorts=no/'` +
		` /etc/firewalld/firewalld.conf`
	return edit + " && firewall-cmd --reload && " + Command("repair")
}

// FixNotes returns what an operator should know before running the fix for a stop.
func FixNotes(stop trace.Stop) []string {
	if isStrictForwardPorts(stop) {
		return []string{"the fix also admits the ports that other programs publish, such as Docker and podman"}
	}
	return nil
}

// FirewalldFix returns the commands by which firewalld forwards a subnet's traffic.
func FirewalldFix(subnet netip.Prefix) string {
	trust := "firewall-cmd --permanent --zone=trusted --add-source=" + subnet.String()
	return trust + " && firewall-cmd --reload && " + Command("repair")
}
