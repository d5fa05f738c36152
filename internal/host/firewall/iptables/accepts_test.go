package iptables

import (
	"strings"
	"testing"

	"nomad-bridge-cni/internal/model"
)

func TestOurAcceptsOverruleOnlyADefault(t *testing.T) {
	const (
		admin = "-A FORWARD -j CNI-FORWARD\n"
		ours  = "-A FORWARD -j NOMAD-CNI-FORWARD\n"
		ban   = "-A FORWARD -s 203.0.113.9/32 -j DROP\n"
		ufw   = `-A FORWARD -j ufw-before-forward
-A FORWARD -j ufw-after-forward
-A FORWARD -j ufw-after-logging-forward
-A FORWARD -j ufw-reject-forward
-A FORWARD -j ufw-track-forward
`
	)
	// want has JUMP for the jump to our accepts.
	for name, c := range map[string]struct{ rules, want string }{
		"nothing else":             {admin, "-A FORWARD JUMP"},
		"in place":                 {admin + ban + ours, ""},
		"a drop is appended":       {admin + ours + ban, "-D FORWARD JUMP; -A FORWARD JUMP"},
		"an accept is appended":    {admin + ours + "-A FORWARD -m mark --mark 0x1 -j ACCEPT\n", ""},
		"an empty chain":           {admin + "-A FORWARD -j f2b\n:f2b -\n", "-A FORWARD JUMP"},
		"a catch-all":              {admin + ban + "-A FORWARD -j REJECT --reject-with icmp-host-prohibited\n", "-I FORWARD 3 JUMP"},
		"one with a comment":       {admin + `-A FORWARD -m comment --comment "-s all" -j DROP` + "\n", "-I FORWARD 2 JUMP"},
		"one that is logged":       {admin + ban + "-A FORWARD -m limit --limit 5/min -j LOG\n-A FORWARD -j DROP\n", "-I FORWARD 3 JUMP"},
		"one for each protocol":    {admin + "-A FORWARD -p tcp -j REJECT --reject-with tcp-reset\n-A FORWARD -j REJECT\n", "-I FORWARD 2 JUMP"},
		"a protocol alone":         {admin + "-A FORWARD -p udp -j REJECT\n", "-A FORWARD JUMP"},
		"a negated condition":      {admin + "-A FORWARD ! -i eth0 -j DROP\n", "-A FORWARD JUMP"},
		"behind the catch-all":     {admin + "-A FORWARD -j DROP\n" + ours, "-D FORWARD JUMP; -I FORWARD 2 JUMP"},
		"everything closed on top": {"-A FORWARD -j DROP\n" + admin + ours, ""},
		"Docker's last word":       {admin + "-A FORWARD -j DOCKER-USER\n-A DOCKER-USER -j DROP\n", "-A FORWARD JUMP"},
		"ufw, deny":                {admin + ufw, "-I FORWARD 4 JUMP"},
		"ufw, reject":              {admin + ufw + "-A ufw-reject-forward -j REJECT\n", "-I FORWARD 4 JUMP"},
		"firewalld":                {admin + "-A FORWARD -j FORWARD_direct\n-A FORWARD -j FORWARD_ZONES\n-A FORWARD -j REJECT\n", "-I FORWARD 3 JUMP"},
		"a chain that only drops":  {admin + ban + "-A FORWARD -j end\n-A end -j LOG\n-A end -j DROP\n", "-I FORWARD 3 JUMP"},
		"a list of who may pass":   {admin + "-A FORWARD -j may\n-A may -s 10.0.0.0/8 -j RETURN\n-A may -j DROP\n", "-A FORWARD JUMP"},
		"a chain with both":        {admin + "-A FORWARD -j site\n-A site -s 203.0.113.9/32 -j DROP\n-A site -j DROP\n", "-I site 2 NESTED"},
		"one that INPUT shares":    {admin + "-A INPUT -j site\n-A FORWARD -j site\n-A site -s 203.0.113.9/32 -j DROP\n-A site -j DROP\n", "-I site 2 NESTED"},
		"one that bans lead to":    {admin + "-A FORWARD -s 203.0.113.9/32 -j end\n-A FORWARD -j end\n-A end -p udp -j DROP\n-A end -j DROP\n", "-I FORWARD 3 JUMP"},
		"a list with no way back":  {admin + "-A FORWARD -g may\n-A may -s 10.0.0.0/8 -j RETURN\n-A may -j DROP\n", "-A FORWARD JUMP"},
		"a chain with no way back": {admin + "-A FORWARD -g site\n-A site -s 203.0.113.9/32 -j DROP\n", "-A site NESTED"},
		"twice":                    {admin + ours + ours, "-D FORWARD JUMP; -D FORWARD JUMP; -A FORWARD JUMP"},
		"where 1.1.0 had it":       {admin + ban + "-A CNI-FORWARD -j NOMAD-CNI-FORWARD\n", "-D CNI-FORWARD JUMP; -A FORWARD JUMP"},
	} {
		var s script
		s.placeAccepts(Parse("*filter\n"+c.rules), model.IPv4)
		got := strings.NewReplacer(nestedAdmitJump(model.IPv4), "NESTED", admitJump, "JUMP").Replace(strings.Join(s.table(filterForward).edits, "; "))
		if got != c.want || (len(s.Drift) > 0) != (c.want != "") {
			t.Errorf("%s: got %q for %v, want %q", name, got, s.Drift, c.want)
		}
	}
}
