package desired_test

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"go4.org/netipx"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/pkg/portmap"
)

// settings are what a container keeps from its own ADD.
type settings struct {
	masquerade, indirect bool
	snat                 portmap.SNAT
}

func settingsOf(s model.Subnet) settings { return settings{s.Masquerade, s.Indirect, s.SNAT} }

// cut returns the policy for all of a subnet on one backend, and that for its parts.
func cut(state desired.State, subnet model.Subnet) (whole model.Subnet, parts []model.Subnet) {
	for _, s := range state.Rules.Subnets {
		switch {
		case s.Backend != subnet.Backend || s.Link != subnet.Link:
		case s.Part && s.Peers == subnet.Prefix:
			parts = append(parts, s)
		case !s.Part && s.Prefix == subnet.Prefix:
			whole = s
		}
	}
	return whole, parts
}

func TestPartsGiveEachContainerItsOwnSettingsOnce(t *testing.T) {
	inParts := 0
	for seed := range uint64(randomLedgers) {
		s := newGenerator(seed).ledger
		// Rules cannot tell two containers on one address apart.
		taken := map[netip.Addr]bool{}
		s = s.WithoutAttachments(func(rec *model.Attachment) (duplicate bool) {
			for _, addr := range rec.Addrs() {
				duplicate, taken[addr] = duplicate || taken[addr], true
			}
			return duplicate
		})
		state := desired.Of(s, desired.Facts{})
		for _, rec := range s.In(model.Attached) {
			access := rec.Network.Access
			if stored := s.Network(rec.Network.Name); stored != nil {
				access = stored.Access
			}
			for i, own := range rec.Network.Subnets {
				whole, parts := cut(state, own)
				if len(parts) == 0 {
					parts = []model.Subnet{whole}
				} else if inParts++; settingsOf(whole) != (settings{snat: portmap.SNATNone}) || whole.Ingress == model.IngressOpen {
					t.Fatalf("seed %d: %+v overrules its parts", seed, whole)
				}
				if !tile(parts, own.Prefix) {
					t.Fatalf("seed %d: %s is not covered exactly once by %+v", seed, own.Prefix, parts)
				}
				got := parts[slices.IndexFunc(parts, func(part model.Subnet) bool { return part.Prefix.Contains(rec.Addrs()[i]) })]
				open := own.Outbound && own.WithAccess(access).Ingress == model.IngressOpen && whole.Ingress != model.IngressPublished
				if settingsOf(got) != settingsOf(own) || (got.Ingress == model.IngressOpen) != open {
					t.Fatalf("seed %d: %s was started with\n%+v under %+v, and has\n%+v", seed, rec, own, access, got)
				}
			}
		}
	}
	if inParts < randomLedgers/4 {
		t.Errorf("only %d addresses were in a subnet with parts", inParts)
	}
}

// tile reports whether each address of prefix, and no other, is in exactly one of the
// parts, which are in order.
func tile(parts []model.Subnet, prefix netip.Prefix) bool {
	next := prefix.Addr()
	for _, part := range parts {
		if part.Prefix.Addr() != next {
			return false
		}
		next = netipx.PrefixLastIP(part.Prefix).Next()
	}
	return next.Prev() == netipx.PrefixLastIP(prefix)
}

func TestContainersOfTheStoredSettingsAddNoRules(t *testing.T) {
	noMasq, opened := apps.with(func(c *conflist) { c.ipMasq = false }), apps.with(func(c *conflist) { c.opens = true })
	for _, edit := range [][2]conflist{{apps, noMasq}, {noMasq, apps}, {apps, opened}, {opened, apps}} {
		before, after := edit[0], edit[1]
		s := ledgerOf([]conflist{after}, before.attach("old", 9), after.attach("first", 2))
		want := desired.Of(s, desired.Facts{}).Rules.Subnets
		for _, host := range []int{3, 8, 10, 200} {
			s = s.With(after.attach(fmt.Sprint("c", host), host))
			if got := desired.Of(s, desired.Facts{}).Rules.Subnets; !reflect.DeepEqual(got, want) {
				t.Errorf("from %+v to %+v, with container %d:\ngot  %+v\nwant %+v", before, after, host, got, want)
			}
		}
	}
}

func TestEditOfTheIngressDefaultSparesRunningContainers(t *testing.T) {
	for _, oldOpens := range []bool{true, false} {
		before, after := apps.with(func(c *conflist) { c.opens = oldOpens }), apps.with(func(c *conflist) { c.opens = !oldOpens })
		old, young := before.attach("old", 2), after.attach("young", 3)
		for ingress, want := range map[model.Ingress][2]bool{
			"": {oldOpens, !oldOpens}, model.IngressOpen: {true, true}, model.IngressPublished: {false, false},
		} {
			after.access.Ingress = ingress
			state := desired.Of(ledgerOf([]conflist{after}, old, young), desired.Facts{})
			admitted := func(rec *model.Attachment) bool {
				return inbound(rec, strangers[model.IPv4], rec.Addrs()[0], false).meets(state, model.IPTables, firewall.Admit, firewall.Accept)
			}
			if got := [2]bool{admitted(old), admitted(young)}; got != want {
				t.Errorf("ingress %q, open by default at first %t: old and young admit %v, want %v", ingress, oldOpens, got, want)
			}
		}
	}
}

// A network that seems idle may have a container whose record is lost.
func TestLimitsOfAnIdleNetworkHoldOnItsSubnet(t *testing.T) {
	limited := model.Access{Ingress: model.IngressPublished, AllowFrom: office}
	for _, names := range [][2]string{{"apps", "batch"}, {"batch", "apps"}} {
		idle := apps.with(func(c *conflist) { c.name, c.access = names[0], limited })
		open := apps.with(func(c *conflist) { c.name, c.opens = names[1], true })
		lost := idle.attach("lost", 2, tcp(8080))
		for name, s := range map[string]desired.Snapshot{
			"alone":                      ledgerOf([]conflist{idle}),
			"beside an open network":     ledgerOf([]conflist{idle, open}),
			"beside another's container": ledgerOf([]conflist{idle, open}, open.attach("web", 3)),
		} {
			for _, mapped := range []bool{true, false} {
				if !inbound(lost, strangers[model.IPv4], lost.Addrs()[0], mapped).meets(desired.Of(s, desired.Facts{}), idle.backend, firewall.Guard, firewall.Drop) {
					t.Errorf("%s %s: a stranger gets in; to a mapped port: %t", idle.name, name, mapped)
				}
			}
		}
	}
}
