package integration

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	backend "nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/linux/nft"
	desired "nomad-bridge-cni/internal/model"
	ports "nomad-bridge-cni/pkg/portmap"
	"nomad-bridge-cni/test/lab"
)

// rulesFor asks for the subnets 10.N.0.0/24, each with a container at .2 that has port 8000+N.
func rulesFor(h *lab.Host, subnets ...int) firewall.Target {
	backend := desired.Backend(h.Firewall.Backend())
	var want firewall.Target
	for _, n := range subnets {
		target := netip.MustParsePrefix(fmt.Sprintf("10.%d.0.2/24", n))
		want.Chains = []desired.SharedChains{{Backend: backend, Family: desired.IPv4, MarkBit: ports.DefaultMarkBit, AdminChain: "CNI-ADMIN"}}
		want.LoopbackGuards = append(want.LoopbackGuards, desired.LoopbackGuard{Backend: backend, Link: desired.LinkPattern(fmt.Sprint("br", n))})
		want.Subnets = append(want.Subnets, desired.Subnet{
			Backend: backend, Prefix: target.Masked(), Link: fmt.Sprint("br", n), SNAT: ports.SNATHairpin,
			Routed: true, Outbound: true, Masquerade: true, Ingress: desired.IngressPublished,
		})
		want.PortSets = append(want.PortSets, desired.PortSet{
			Owner: ports.Owner{Network: "apps", ContainerID: fmt.Sprint("c", n)}, Backend: backend, SNAT: ports.SNATHairpin,
			Targets: []netip.Prefix{target}, Mappings: []ports.Mapping{{Protocol: ports.TCP, HostPort: uint16(8000 + n), ContainerPort: 80}},
		})
	}
	return want
}

// syncBoth calls Diff or Apply of both backends.
func syncBoth(h *lab.Host, method func(firewall.Backend, context.Context, firewall.Target) (firewall.Findings, error), want firewall.Target) (all firewall.Findings) {
	h.T.Helper()
	var conn nft.Conn
	defer conn.Close()
	for _, syncer := range []firewall.Backend{backend.Backend{Conn: &conn}, iptables.Backend{}} {
		report, err := method(syncer, h.T.Context(), want)
		h.Must(err)
		all.Merge(report)
	}
	return all
}

// converge applies want, and checks that Diff foretold the change and then finds none.
func converge(h *lab.Host, want firewall.Target) firewall.Findings {
	h.T.Helper()
	foretold, report := syncBoth(h, firewall.Backend.Diff, want), syncBoth(h, firewall.Backend.Apply, want)
	equal(h, "Apply's report", fmt.Sprint(report), fmt.Sprint(foretold))
	equal(h, "drift after Apply", fmt.Sprint(syncBoth(h, firewall.Backend.Diff, want).Drift), "[]")
	return report
}

// ownRules lists our rules in the kernel's order.
func ownRules(h *lab.Host) string {
	return h.Sh(`iptables-save | grep -e '^-A .*CNI-' | sort -s -k2,2
		for chain in loopback guard postrouting prerouting output; do nft list chain inet nomad_cni $chain 2>/dev/null || :; done`)
}

func TestOrphansKeepTheirPlace(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		converge(h, rulesFor(h, 1, 2, 3))
		before := ownRules(h)
		report := converge(h, rulesFor(h, 1, 3))
		equal(h, "drift", len(report.Drift), 0)
		contains(h, fmt.Sprint(report.Orphans), "10.2.0.0/24")

		// The chains are rewritten around the orphans, and then a part of the table.
		open := rulesFor(h, 1, 3)
		open.Subnets[0].Masquerade = false
		converge(h, open)
		if h.Firewall == lab.NFTables {
			h.Sh(`nft flush chain inet nomad_cni output; nft delete chain inet nomad_cni output
				nft 'add chain inet nomad_cni guard { policy drop; }'; nft 'add table inet nomad_cni { flags dormant; }'`)
		}
		converge(h, rulesFor(h, 1, 3))
		converge(h, rulesFor(h, 1, 3))
		for _, subnet := range []string{`10\.[23]\.0\.0/24 `, `10\.1\.0\.0/24 `} {
			comments := regexp.MustCompile(`"` + subnet + `.*`)
			equal(h, "the rules", strings.Join(comments.FindAllString(ownRules(h), -1), "\n"), strings.Join(comments.FindAllString(before, -1), "\n"))
		}

		var nothing firewall.Target
		report = converge(h, nothing)
		// Only the early exit goes, since no wanted rule says which connections may take it.
		equal(h, "drift", len(report.Drift), 1)
		lacks(h, ownRules(h), "settled connections")
		contains(h, fmt.Sprint(report.Orphans), "10.1.0.0/24", "10.2.0.0/24", "10.3.0.0/24")
		nothing.Unrecorded, nothing.RetiredGuards = desired.NoUnrecorded{}, []desired.LinkPattern{"br1", "br3"}
		report = converge(h, nothing)
		equal(h, "orphans", fmt.Sprint(report.Orphans, report.OrphanGuards), "[] [br2]")
		contains(h, ownRules(h), "stays off br2")
		lacks(h, ownRules(h), "10.2.0.0/24 ingress", "stays off br1")
		nothing.RetiredGuards = report.OrphanGuards
		converge(h, nothing)
		lacks(h, h.Rules(), "NOMAD-CNI", "nomad_cni")
	})
}

func TestRulesUseTheConfiguredMark(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		want := rulesFor(h, 1)
		want.Subnets[0].KeepSourceOn, want.Subnets[0].Mark = lab.Uplink, 1<<5
		converge(h, want)
		marking := regexp.MustCompile(`(?m)^.*mark.* 0x0*20\b.*replies would bypass|^.*replies would bypass.*mark 0x20/`)
		equal(h, "rules that set or test the mark", len(marking.FindAllString(ownRules(h), -1)), 2)
	})
}

func TestMisshapenTableIsRebuilt(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		converge(h, rulesFor(h, 1))
		before := h.Rules()
		for _, object := range []string{"chain guard { }", "map ports4 { type ipv4_addr : ipv4_addr; }"} {
			feed(h, "nft -f -", "delete table inet nomad_cni\ntable inet nomad_cni { "+object+"; }")
			equal(h, "flushed", converge(h, rulesFor(h, 1)).Flushed, true)
			equal(h, "the rules", h.Rules(), before)
		}
	})
}

func TestOvertakenStockChainsGoInBothFamilies(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT, lab.IPTablesLegacy}, func(h *lab.Host) {
		c := h.Conflist(shape(h, "dual-stack")).Add(h.Container("stock", 8080))
		want := rulesFor(h, 1)
		want.Holders, want.Adding = map[netip.Addr]string{netip.MustParseAddr(c.IP()): "c1"}, []string{c.ID}
		equal(h, "stock containers", len(converge(h, want).Stock), 1)
		want.Adding = nil
		equal(h, "stock containers", len(converge(h, want).Stock), 0)
		lacks(h, h.Rules(), `id: \"`+c.ID)
	})
}

func TestFailedListingIsNotTakenForARuleset(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		ctx, want := h.T.Context(), rulesFor(h, 1)
		converge(h, want)
		multi, err := os.Readlink("/run/lab/bin/iptables")
		h.Must(err)
		h.Write("/run/lab/killed", "#!/bin/sh\nkill -9 $$\n", 0o755)
		h.Sh("mount --bind /run/lab/killed " + multi)

		report, err := iptables.Backend{}.Apply(ctx, want)
		equal(h, "failed", err != nil, h.Firewall != lab.NFTables)
		equal(h, "unread", report.Unread, h.Firewall == lab.NFTables)
		_, usableErr := iptables.Usable(ctx)
		_, legibleErr := iptables.Legible(ctx)
		_, _, listErr := iptables.List(ctx, desired.IPv4)
		equal(h, "a probe claims to know", slices.Contains([]error{usableErr, legibleErr, listErr}, nil), false)

		h.Sh("umount " + multi)
		h.Hide("xtables-nft-multi", "xtables-legacy-multi")
		report, err = iptables.Backend{}.Diff(ctx, firewall.Target{})
		h.Must(err)
		equal(h, "unread without iptables", report.Unread, false)
	})
}

func TestSyncersEndWithTheContext(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
		h.Write("/run/lab/stuck", "#!/bin/sh\ntouch /run/lab/waiting\nsleep 600\n", 0o755)
		h.Sh("mount --bind /run/lab/stuck $(readlink /run/lab/bin/iptables)")
		ctx, cancel := context.WithCancel(h.T.Context())
		done := make(chan error)
		go func() {
			_, err := iptables.Backend{}.Apply(ctx, firewall.Target{})
			done <- err
		}()
		h.Eventually(func() error { return exec.CommandContext(ctx, "test", "-e", "/run/lab/waiting").Run() })
		cancel()
		equal(h, "iptables is cancelled", errors.Is(<-done, context.Canceled), true)
		_, err := backend.Backend{Conn: new(nft.Conn)}.Apply(ctx, firewall.Target{})
		equal(h, "nftables is cancelled", errors.Is(err, context.Canceled), true)
	})
}

func TestStampSeesTheVariant(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
		stamp := func(variant string) uint64 {
			h.UseIPTables(variant)
			value, err := new(iptables.Stamper).Stamp(h.T.Context())
			h.Must(err)
			return value
		}
		first := stamp("nft")
		equal(h, "the same under legacy", stamp("legacy") == first, false)
		equal(h, "the stamp", stamp("nft"), first)
	})
}

// crowd adds foreign rules to a chain of their own, to many such, and to built-in chains.
func crowd(h *lab.Host, rules int) {
	var script strings.Builder
	for table, chains := range map[string][]string{"filter": {"BANS", "FORWARD"}, "nat": {"PREROUTING", "POSTROUTING", "SERVICE"}, "mangle": {"FORWARD"}} {
		script.WriteString("*" + table + "\n:BANS - [0:0]\n")
		for _, chain := range chains {
			for i := range rules {
				name := chain
				if chain == "SERVICE" {
					name = fmt.Sprint(chain, i)
					script.WriteString(":" + name + " - [0:0]\n")
				}
				fmt.Fprintf(&script, "-A %s -s 198.18.%d.%d -j ACCEPT\n", name, i>>8, i&255)
			}
		}
		script.WriteString("COMMIT\n")
	}
	h.Write("/run/lab/crowd", script.String(), 0o644)
	h.Sh("iptables-restore --noflush /run/lab/crowd")
}

func TestCrowdedRulesetIsReadByName(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		stock := h.Conflist(shape(h, "dual-stack")).Add(h.Container("stock", 8080))
		converge(h, rulesFor(h, 1, 2))
		want := rulesFor(h, 1, 2)
		small, before := syncBoth(h, firewall.Backend.Diff, want), ownRules(h)
		equal(h, "stock containers", len(small.Stock), 1)

		crowd(h, 2000)
		// The wrapper leads to these, which log their use.
		h.Sh(`cd /run/lab/bin; rm iptables; printf '#!/bin/sh\nexec iptables-nft "$@"\n' >iptables
			printf '#!/bin/sh\ntouch /run/lab/listed\nexec xtables-nft-multi iptables-save\n' >iptables-nft-save; chmod +x iptables iptables-nft-save`)
		equal(h, "the report", fmt.Sprint(syncBoth(h, firewall.Backend.Diff, want)), fmt.Sprint(small))

		h.Sh(`iptables -A FORWARD -m comment --comment "CNI firewall plugin rules" -j CNI-FORWARD; iptables -F NOMAD-CNI-FORWARD`)
		if h.Firewall == lab.IPTablesNFT {
			h.Sh("iptables -t mangle -D FORWARD -j NOMAD-CNI-GUARD; iptables -t nat -F " + want.PortSets[0].Owner.ChainName("DN-"))
		}
		contains(h, fmt.Sprint(converge(h, want).Drift), "duplicated", "missing")
		equal(h, "the rules", ownRules(h), before)

		// A jump with a match that only iptables can spell is somebody else's.
		h.Sh("iptables -A FORWARD -i eth9 -j CNI-FORWARD")
		equal(h, "drift", len(converge(h, want).Drift), 0)

		want.Holders = map[netip.Addr]string{netip.MustParseAddr(stock.IP()): "c1"}
		converge(h, want)
		lacks(h, ownRules(h), `id: \"`+stock.ID)

		h.Sh("nft add rule ip filter CNI-FORWARD ct state vmap '{ established : accept }'; nft flush chain ip filter NOMAD-CNI-FORWARD")
		equal(h, "drift in an illegible table", len(converge(h, want).Drift), 0)
		legible, err := iptables.Legible(h.T.Context())
		h.Must(err)
		equal(h, "legible", legible, true)

		h.Sh("nft add rule ip nat POSTROUTING ct state vmap '{ established : accept }'")
		legible, err = iptables.Legible(h.T.Context())
		h.Must(err)
		equal(h, "legible", legible, false)
		lacks(h, h.Sh("ls /run/lab"), "listed")
	})
}

// To print any chain, iptables would load the long built-in ones.
func TestCrowdedRulesetCostsTheNFTablesBackendNoProcess(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		want := rulesFor(h, 1)
		want.Chains = append(want.Chains, desired.SharedChains{Backend: desired.NFTables, Family: desired.IPv6})
		for i, prefix := range []string{"10.8.0.0/16", "10.9.16.0/20", "10.10.0.7/32", "fd00:1::/64", "fd00:2::/61", "fd00:3::7/128"} {
			want.Subnets = append(want.Subnets, desired.Subnet{
				Backend: desired.NFTables, Prefix: netip.MustParsePrefix(prefix), Link: []string{"", "fifteen-letters"}[i%2], Outbound: i%3 > 0,
			})
		}
		converge(h, want)
		h.Sh(`iptables -A CNI-FORWARD -s 10.7.0.2 -j ACCEPT; iptables -A CNI-FORWARD -d 10.7.0.2 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
			(echo '*filter'; seq -f '-A INPUT -s 2001:db8::%g -j DROP' 2000; echo COMMIT) | ip6tables-restore --noflush`)
		crowd(h, 2000)
		h.Write("/run/lab/broken", "#!/bin/sh\nexit 1\n", 0o755)
		h.Sh("mount --bind /run/lab/broken $(readlink /run/lab/bin/iptables)")

		want.Removals = []desired.Removal{{Stock: true, Addrs: []netip.Addr{netip.MustParseAddr("10.7.0.2")}}}
		report := syncBoth(h, firewall.Backend.Diff, want)
		equal(h, "unread", report.Unread, false)
		equal(h, "drift", fmt.Sprint(report.Drift), "[{stale iptables forward rules of 10.7.0.2}]")
	})
}

func TestLongChainIsReadWhileItShrinks(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
		const total, deletions = 3000, 200
		crowd(h, total)
		var conn nft.Conn
		defer conn.Close()
		table := nft.TableID{Name: "filter", Family: nftables.TableFamilyIPv4}
		all, err := conn.Rules(h.T.Context(), table, "BANS")
		h.Must(err)
		equal(h, "rules", len(all), total)

		done := make(chan error, 1)
		go func() {
			var other nftables.Conn
			var err error
			for _, rule := range all[:deletions] {
				err = errors.Join(err, other.DelRule(&nftables.Rule{Table: &nftables.Table{Name: table.Name, Family: table.Family}, Chain: &nftables.Chain{Name: "BANS"}, Handle: rule.Handle}), other.Flush())
			}
			done <- err
		}()
		for running := true; running; running = len(done) == 0 {
			rules, err := conn.Rules(h.T.Context(), table, "BANS")
			if err != nil {
				contains(h, err.Error(), "changes too fast")
				continue
			}
			rules = slices.DeleteFunc(rules, func(r nft.KernelRule) bool { return r.Handle < all[deletions].Handle })
			equal(h, "rules that were never deleted", len(rules), total-deletions)
		}
		h.Must(<-done)
	})
}
