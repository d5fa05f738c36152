package iptables

import (
	"slices"
	"strings"
	"testing"
)

func TestOurJumpGoesBelowDockers(t *testing.T) {
	const ours = "-j CNI-FORWARD"
	old := []string{"-j DOCKER-USER", "-j DOCKER-ISOLATION-STAGE-1", "-o docker0 -j ACCEPT", "-o docker0 -j DOCKER", "-i docker0 -j ACCEPT"}
	recent := []string{"-j DOCKER-USER", "-j DOCKER-FORWARD"}
	for name, c := range map[string]struct {
		forward []string
		want    string
	}{
		"no Docker":         {[]string{"-j ufw-before-forward"}, "-I FORWARD " + ours},
		"Docker 20":         {old, "-I FORWARD 5 " + ours},
		"Docker 28 and ufw": {append(recent, "-j ufw-before-forward", "-j REJECT"), "-I FORWARD 3 " + ours},
		"in place":          {append(recent, ours), ""},
		"further down":      {append(recent, "-j KUBE-FORWARD", ours), ""},
		"on top":            {slices.Concat([]string{ours}, recent), "-D FORWARD " + ours + "; -A FORWARD " + ours},
		"between":           {[]string{recent[0], ours, recent[1]}, "-D FORWARD " + ours + "; -A FORWARD " + ours},
		"above and below":   {slices.Concat([]string{ours}, recent, []string{ours}), "-D FORWARD " + ours + "; -D FORWARD " + ours + "; -A FORWARD " + ours},
		"twice below":       {append(recent, ours, ours), "-D FORWARD " + ours},
	} {
		var s script
		s.ensureBelowDocker(Listing{filterForward: {Rules: c.forward}}, ours)
		if got := strings.Join(s.table(filterForward).edits, "; "); got != c.want || (len(s.Drift) > 0) != (c.want != "") {
			t.Errorf("%s: got %q for %v, want %q", name, got, s.Drift, c.want)
		}
	}
}
