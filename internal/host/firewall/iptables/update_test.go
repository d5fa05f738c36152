package iptables

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// randomPortSet has one of each family's addresses or both, and ports from firstPort on.
func randomPortSet(dice *rand.Rand, n int, firstPort uint16) model.PortSet {
	targets := []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("10.0.0.%d/24", n+2)), netip.MustParsePrefix(fmt.Sprintf("fd00::%d/64", n+2))}
	p := model.PortSet{
		Owner:   portmap.Owner{Network: "apps", ContainerID: fmt.Sprint("c", n)},
		Backend: []model.Backend{model.IPTables, model.IPTables, model.NFTables}[dice.IntN(3)],
		SNAT:    []portmap.SNAT{portmap.SNATNone, portmap.SNATHairpin, portmap.SNATAll}[dice.IntN(3)],
		Targets: [][]netip.Prefix{targets, targets[:1], targets[1:]}[dice.IntN(3)],
	}
	for _, offset := range dice.Perm(20)[:1+dice.IntN(20)] {
		p.Mappings = append(p.Mappings, portmap.Mapping{
			Protocol: []portmap.Protocol{portmap.TCP, portmap.UDP}[dice.IntN(2)],
			HostIP:   []netip.Addr{{}, netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}[dice.IntN(3)],
			HostPort: firstPort + uint16(offset), ContainerPort: 80,
		})
	}
	return p
}

// carryOut does to a listing what iptables would do with the script.
func carryOut(have Listing, s script) {
	for _, chain := range s.shared {
		have[chain] = Content{}
	}
	for table, t := range s.tables {
		for _, line := range t.declarations {
			have[Chain{table, strings.Fields(line)[0][1:]}] = Content{}
		}
		for _, line := range slices.Concat(t.edits, t.removals) {
			words := strings.SplitN(line, " ", 3)
			chain := Chain{table, words[1]}
			switch rules := have[chain].Rules; words[0] {
			case "-A":
				have[chain] = Content{Rules: append(rules, words[2])}
			case "-I":
				have[chain] = Content{Rules: slices.Insert(rules, 0, words[2])}
			case "-D":
				at := slices.Index(rules, words[2])
				have[chain] = Content{Rules: slices.Delete(rules, at, at+1)}
			case "-X":
				delete(have, chain)
			}
		}
	}
}

func TestUpdateEqualsTheFullDiff(t *testing.T) {
	for seed := range uint64(300) {
		dice := rand.New(rand.NewPCG(seed, 0))
		var others firewall.Target
		for _, family := range model.Families {
			others.Chains = append(others.Chains, model.SharedChains{Backend: model.IPTables, Family: family, MarkBit: portmap.DefaultMarkBit})
		}
		for n := range dice.IntN(5) {
			others.PortSets = append(others.PortSets, randomPortSet(dice, n, 8000)) // these contest each other's ports
		}
		subject := []model.PortSet{randomPortSet(dice, 9, 9000)}
		with, without := others, others
		with.PortSets = slices.Concat(subject, others.PortSets)
		without.Removals = []model.Removal{{Owner: subject[0].Owner}}

		written := 0
		for _, family := range model.Families {
			have := Listing{}
			carryOut(have, diff(have, others, family))
			added := diff(have, with, family)
			if nat := added.tables["nat"]; nat != nil {
				written += len(nat.declarations) + len(nat.edits)
			}
			chain, create := portChain(subject[0].Owner).Name, updateOf(nil, subject, family)
			if text := strings.Replace(create.String(), "-N "+chain, ":"+chain+" - [0:0]", 1); text != added.String() {
				t.Errorf("seed %d: Update would run\n%s\nand Apply\n%s", seed, &create, &added)
			}
			carryOut(have, added)
			if again := diff(have, with, family); len(again.Drift) > 0 {
				t.Fatalf("seed %d: not in sync: %v", seed, again.Drift)
			}
			fast, full := updateOf(subject, nil, family), diff(have, without, family)
			if fast.String() != full.String() {
				t.Errorf("seed %d: Update would run\n%s\nand Apply\n%s", seed, &fast, &full)
			}
		}
		if commits := StockCommits(subject); int(commits) != written {
			t.Errorf("seed %d: stock portmap is to write %d chains and rules, and Apply writes %d", seed, commits, written)
		}
	}
}

// diff returns the script that would turn have into want.
func diff(have Listing, want firewall.Target, family model.Family) script {
	r := ruleset{command: command{family: family}, have: have}
	r.diff(want)
	return r.script
}
