package spec_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/policy/spec"
)

// randomRules returns rules for the jobs x, y and z of the namespaces a, b and c, and for the ports 1 and 2.
func randomRules(r *rand.Rand) (rules []string) {
	pick := func(choices ...string) string { return choices[r.IntN(len(choices))] }
	selector := func() string {
		return fmt.Sprintf(`{"namespace": %q, "job": %q}`, pick("a", "b", "*"), pick("x", "y", "*"))
	}
	entries := func(key string) string {
		var list []string
		for range r.IntN(3) {
			peers := pick("", `"KEY": [`+selector()+`],`, `"KEY": [{"host": true}, `+selector()+`],`, `"KEY": [{"cidr": "10.0.0.0/8"}],`)
			list = append(list, "{"+strings.Replace(peers, "KEY", key, 1)+pick("", `"ports": [1]`, `"ports": [2]`)+"}")
		}
		return "[" + strings.Join(list, ", ") + "]"
	}
	for range r.IntN(4) {
		rules = append(rules, `{"select": `+selector()+pick("", `, "ingress": `+entries("from"))+pick("", `, "egress": `+entries("to"))+"}")
	}
	return rules
}

func TestGainsEqualTheJudgementOfEveryPair(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	running := jobs("a/x", "a/y", "a/z", "b/x", "b/y", "b/z", "c/x", "c/z", "/")
	for range 500 {
		shared := randomRules(r)
		edition := func() string {
			rules := strings.Join(slices.Concat(shared, randomRules(r)), ",\n")
			return fmt.Sprintf(`{"version": 1, "isolateNamespaces": %t, "rules": [%s]}`, r.IntN(3) == 0, rules)
		}
		ownText, otherText := edition(), edition()
		own, other := parse(t, ownText), parse(t, otherText)
		paths, gains := slices.Collect(own.Paths(running, both)), own.Gains(other, running, both)

		for _, client := range running {
			for _, server := range running {
				from, to := spec.Endpoint{Kind: spec.Container, Job: client}, spec.Endpoint{Kind: spec.Container, Job: server}
				port := spec.PortOf(spec.TCP, uint16(1+r.IntN(3)))
				fromName, toName := from.String(), to.String()
				has := func(p spec.Path) bool { return p.From == fromName && p.To == toName && p.Ports.Contains(port) }
				allows := func(p *spec.Policy) bool { return spec.Judge(p.Party(from), p.Party(to), port).Allowed() }
				if slices.ContainsFunc(paths, has) != allows(own) || slices.ContainsFunc(gains, has) != (allows(own) && !allows(other)) {
					t.Fatalf("%s to %s, %s, under\n%s\nand\n%s\npaths: %v\ngains: %v", from, to, port, ownText, otherText, paths, gains)
				}
			}
		}
	}
}
