package nftables

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// randomPortSet has one of each family's addresses or both, and ports from firstPort on.
func randomPortSet(dice *rand.Rand, n int, firstPort uint16) model.PortSet {
	targets := []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("10.0.0.%d/24", n+2)), netip.MustParsePrefix(fmt.Sprintf("fd00::%d/64", n+2))}
	p := model.PortSet{
		Owner:   portmap.Owner{Network: "apps", ContainerID: fmt.Sprint("c", n)},
		Backend: []model.Backend{model.NFTables, model.NFTables, model.IPTables}[dice.IntN(3)],
		Targets: [][]netip.Prefix{targets, targets[:1], targets[1:]}[dice.IntN(3)],
	}
	for range 1 + dice.IntN(6) {
		p.Mappings = append(p.Mappings, portmap.Mapping{
			Protocol: []portmap.Protocol{portmap.TCP, portmap.UDP}[dice.IntN(2)],
			HostIP:   []netip.Addr{{}, netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}[dice.IntN(3)],
			HostPort: firstPort + uint16(dice.IntN(3)), ContainerPort: 80 + uint16(dice.IntN(2)),
		})
	}
	return p
}

func tableOf(sets []model.PortSet) nft.Table { return tableInUse(model.Rules{PortSets: sets}) }

func TestUpdateEqualsTheFullDiff(t *testing.T) {
	for seed := range uint64(1000) {
		dice := rand.New(rand.NewPCG(seed, 0))
		var others []model.PortSet
		for n := range dice.IntN(5) {
			others = append(others, randomPortSet(dice, n, 8000)) // these contest each other's ports
		}
		// The subject arrives, leaves or changes.
		before := []model.PortSet{randomPortSet(dice, 9, 9000)}[:dice.IntN(2)]
		after := []model.PortSet{randomPortSet(dice, 9, 9000)}[:dice.IntN(2)]
		orphan := randomPortSet(dice, 20, 7000)
		have := tableOf(slices.Concat(before, others, []model.PortSet{orphan}))

		want := firewall.Target{Rules: model.Rules{PortSets: slices.Concat(after, others)}}
		for _, p := range slices.Concat(before, want.PortSets) {
			for _, target := range p.Targets {
				want.Recorded = append(want.Recorded, target.Addr())
			}
		}
		whole := have
		whole.Elements = withOrphanPorts(&firewall.Findings{}, have.Elements, want)
		differences, _ := nft.Between([]nft.Table{have}, []nft.Table{whole})
		inPlace, _ := nft.Between([]nft.Table{tableOf(before)}, []nft.Table{tableOf(after)})
		fast, full := inPlace[0], differences[0]
		if !slices.Equal(fast.Stale, full.Stale) || !slices.Equal(fast.Missing, full.Missing) {
			t.Errorf("seed %d: Update would change %v, and Apply %v", seed, fast, full)
		}
	}
}
