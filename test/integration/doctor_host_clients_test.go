package integration

import (
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// otherRule is a rule of another program's, with the commands that add and remove it.
type otherRule struct{ add, remove string }

func iptablesRule(table, chain, spec string) otherRule {
	return otherRule{"iptables -t " + table + " -I " + chain + " " + spec, "iptables -t " + table + " -D " + chain + " " + spec}
}

// nftChain is the chain "own" of the table "inet other", given from its type onwards.
func nftChain(body string) otherRule {
	return otherRule{"nft 'table inet other { chain own { type " + body + "; }; }'", "nft delete table inet other"}
}

func TestDoctorOnMarksOfTheHostsOwnClients(t *testing.T) {
	const (
		nftOwn     = "chain own of nftables table inet other"
		overwrite  = "-j MARK --set-xmark 0x1/0xffffffff"
		keepBit    = "-j MARK --set-xmark 0x1/0xffffdfff"
		nftKeepBit = "meta mark set meta mark & 0x2000 | 0x1"
	)
	cases := []struct {
		culprit string
		// mended is broken after the fix's advice.
		broken, mended otherRule
	}{
		{nftOwn, nftChain("route hook output priority 0; meta mark set 0x1"), nftChain("route hook output priority 0; " + nftKeepBit)},
		{nftOwn, nftChain("filter hook output priority -99; meta mark set ct mark"), nftChain("filter hook output priority -99; " + nftKeepBit)},
		{nftOwn, nftChain("filter hook postrouting priority 0; ip saddr 127.0.0.0/8 meta mark set 0x1"), nftChain("filter hook postrouting priority 0; " + nftKeepBit)},
		{nftOwn, nftChain("nat hook postrouting priority 90; meta mark set 0x1"), nftChain("nat hook postrouting priority 90; " + nftKeepBit)},
		{"filter/OUTPUT", iptablesRule("filter", "OUTPUT", overwrite), iptablesRule("filter", "OUTPUT", keepBit)},
		{"nat/POSTROUTING", iptablesRule("nat", "POSTROUTING", overwrite), iptablesRule("nat", "POSTROUTING", keepBit)},
		{
			"mangle/POSTROUTING", iptablesRule("mangle", "POSTROUTING", "-m addrtype --src-type LOCAL -j CONNMARK --restore-mark"),
			iptablesRule("mangle", "POSTROUTING", "-j CONNMARK --restore-mark --mask 0xffffdfff"),
		},
	}
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		c := h.Network("apps").Add(h.Container("web", 8080))
		for _, rule := range cases {
			h.Sh(rule.broken.add)
			if h.Firewall == lab.NFTables {
				answers(h, 8080, c)
				healthy(h)
			} else {
				h.Misses(localhost, 8080)
				h.Reaches(lab.HostV4, 8080, c.Name)
				examine(h).only("error", "mark-conflict", rule.culprit+" clears the mark 0x2000", "from the host to 127.0.0.1", "0xffffdfff", "meta mark & 0x2000 | VALUE")
			}
			h.Sh(rule.broken.remove + "; " + rule.mended.add)
			answers(h, 8080, c)
			healthy(h)
			h.Sh(rule.mended.remove)
		}
	})
}

func TestDoctorNamesTheChainThatHarmsTheMark(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		h.Connect()
		stock := wholeStockChain(h, "stock")
		c := stock.Add(h.Container("stock", 8080))
		neighbour := stock.Add(h.Container("neighbour"))
		clears := nftChain("filter hook output priority 0; meta mark set 0")
		h.Sh(clears.add + "; iptables -t mangle -A POSTROUTING -j MARK --set-xmark 0x4/0x4")
		h.Misses(localhost, 8080)
		neighbour.Reaches(lab.HostV4, 8080, c.Name)
		d := examine(h, "--probe")
		f := d.only("error", "mark-conflict", "chain own of nftables table inet other clears")
		lacks(h, f.String(), "own subnet")
		d.probes("stock", "localhost", localhost, "silent mark-conflict")
		h.Sh(clears.remove)

		h.Sh(nftChain("filter hook output priority 0; meta mark & 0x2000 != 0 drop").add)
		h.Misses(localhost, 8080)
		examine(h).only("error", "mark-conflict", "drops packets with the mark 0x2000", "from the host to 127.0.0.1")
	})
}

func TestDoctorPassesHarmlessRulesOnOutput(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT, lab.IPTablesLegacy}, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", dualStack)
		c := n.Add(h.Container("web", 8080))
		for _, rule := range []otherRule{
			// These come before the mark is set, or after it has been read.
			iptablesRule("mangle", "OUTPUT", "-j MARK --set-mark 0x1"),
			nftChain("route hook output priority mangle; meta mark set 0x1"),
			nftChain("filter hook postrouting priority 200; meta mark set 0x1"),
			// These are about other packets. On the output hook ours are bound for lo throughout.
			iptablesRule("filter", "OUTPUT", "-m owner --uid-owner 0 -p tcp --dport 443 -j MARK --set-mark 0x1"),
			iptablesRule("filter", "OUTPUT", "-o nomad-cni0 -p tcp -j DROP"),
			nftChain("filter hook postrouting priority 0; oifname uplink0 meta mark set 0x1"),
			nftChain("filter hook output priority 0; policy drop; oifname lo accept; ct state established accept; meta l4proto ipv6-icmp accept"),
			// These put the mark back, or masquerade without it.
			nftChain("filter hook output priority 0; ct mark set meta mark; meta mark set 0; meta mark set ct mark"),
			nftChain("nat hook postrouting priority 90; meta mark set 0; masquerade"),
			iptablesRule("nat", "POSTROUTING", "-m mark --mark 0x4000/0x4000 -j MARK --set-mark 0"),
		} {
			h.Sh(rule.add)
			answers(h, 8080, c)
			healthy(h)
			h.Sh(rule.remove)
		}

		// A port on one address of the host's, as Nomad maps it, has no clients on localhost.
		n.Del(c)
		c.Mappings = lab.Ports(lab.HostV4, 8080)
		n.Add(c)
		h.Sh(nftChain("filter hook output priority 0; meta mark set 0").add)
		h.Reaches(lab.HostV4, 8080, c.Name)
		healthy(h)
	})
}

func TestDoctorOnDropsOfTheHostsOwnClients(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		c := h.Network("apps", dualStack).Add(h.Container("web", 8080))
		const nftOwn = "chain own of nftables table inet other drops "
		for _, drop := range []struct {
			rule         otherRule
			asked, cause string
		}{
			{iptablesRule("raw", "OUTPUT", "-p tcp --dport 8080 -j DROP"), lab.HostV4, "raw/OUTPUT drops the host's own clients"},
			{iptablesRule("filter", "OUTPUT", "-d 172.16.0.0/12 -j DROP"), lab.HostV4, "filter/OUTPUT drops the host's own clients"},
			{nftChain("filter hook output priority 0; ip6 daddr fd00::/8 tcp dport 80 drop"), lab.HostV6, nftOwn + "the host's own clients"},
			{nftChain("filter hook postrouting priority 0; oifname != lo ip saddr 127.0.0.0/8 drop"), localhost, nftOwn + "the host's own clients"},
			{nftChain("filter hook input priority 0; iifname != lo ip daddr 127.0.0.0/8 drop"), localhost, nftOwn + "the replies to the host's own clients"},
			{iptablesRule("filter", "INPUT", "-i nomad-cni0 -j DROP"), lab.HostV4, "filter/INPUT drops the replies to the host's own clients"},
		} {
			h.Sh(drop.rule.add)
			h.LAN.Reaches(lab.HostV4, 8080, c.Name)
			_, err := h.Glance(lab.TCP, drop.asked, 8080)
			if err == nil {
				h.T.Fatalf("%s answers after %s", drop.asked, drop.rule.add)
			}
			f := examine(h).only("error", "host-blocked", drop.cause, "8080/tcp of container web", "from the host to "+drop.asked)
			f.Fix = strings.TrimPrefix(f.Fix, "if that is not meant: ")
			cure(h, f)
			h.Reaches(drop.asked, 8080, c.Name)
			h.Sh("nft add table inet other; nft delete table inet other; iptables -F INPUT; iptables -F OUTPUT")
		}
	})
}

func TestDoctorOnTheTranslationOfTheHostsOwnClients(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		h.Connect()
		c := wholeStockChain(h, "stock").Add(h.Container("stock", 8080))
		h.Sh("iptables -t nat -I OUTPUT -p tcp --dport 8080 -j REDIRECT --to-ports 9")
		_, err := h.Glance(lab.TCP, lab.HostV4, 8080)
		if err == nil {
			h.T.Fatal("the port answers in spite of the redirect")
		}
		f := examine(h).only("error", "rules-shadowed", "nat/OUTPUT takes the host's own clients")
		f.Fix = strings.TrimPrefix(f.Fix, "stop the program that has the port, or: ")
		cure(h, f)

		h.Sh("iptables -t nat -F OUTPUT")
		h.Misses(lab.HostV4, 8080)
		h.LAN.Reaches(lab.HostV4, 8080, c.Name)
		cure(h, examine(h).only("error", "rules-missing", "nothing in iptables chain nat/OUTPUT"))
		answers(h, 8080, c)
	})
}

func TestDoctorTakesEveryTableWithOurPrefixForOurs(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		h.Network("apps").Add(h.Container("web", 8080))
		const dropping = " { chain c { type filter hook forward priority 0; policy drop; }; }'"
		h.Sh("nft 'table inet nomad_cni_later" + dropping)
		healthy(h)
		h.Sh("nft 'table inet nomad_other" + dropping)
		examine(h).only("error", "forward-dropped", "inet nomad_other")
	})
}
