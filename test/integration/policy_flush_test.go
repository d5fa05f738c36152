package integration

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/test/lab"
)

// stream is UDP that one namespace keeps sending to another, which never answers.
type stream struct {
	what    string
	from    *net.UDPConn
	to      netip.AddrPort
	arrived atomic.Int64
}

// streams are sent in turn by one goroutine, without a pause.
type streams struct {
	h    *lab.Host
	list []*stream
	// rounds counts how often all have been sent.
	rounds atomic.Int64
}

func streamSocket(h *lab.Host, n *lab.Netns, port int) (conn *net.UDPConn) {
	h.T.Helper()
	h.Must(n.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: port})
		return err
	}))
	h.T.Cleanup(func() { _ = conn.Close() })
	return conn
}

// add adds a stream for each of the target's addresses.
func (s *streams) add(from, to *lab.Netns, addrs ...string) {
	for _, addr := range addrs {
		port := 7000 + len(s.list)
		s.between(streamSocket(s.h, from, 0), streamSocket(s.h, to, port), from.Name+" to "+to.Name, addr, port)
	}
}

func (s *streams) between(from, to *net.UDPConn, what, addr string, port int) {
	one := &stream{what: what + " at " + addr, from: from, to: netip.AddrPortFrom(netip.MustParseAddr(addr), uint16(port))}
	s.list = append(s.list, one)
	go func() {
		for {
			if _, err := to.Read(make([]byte, 8)); err != nil {
				return
			}
			one.arrived.Add(1)
		}
	}()
}

// start sends until the function that it returns is called, or the test ends.
func (s *streams) start() (stop func()) {
	var stopped atomic.Bool
	var sender sync.WaitGroup
	sender.Go(func() {
		for !stopped.Load() {
			for _, one := range s.list {
				// A socket whose packets wait for a neighbour must not hold up the others.
				_ = one.from.SetWriteDeadline(time.Now().Add(time.Millisecond))
				_, _ = one.from.WriteToUDPAddrPort([]byte("x"), one.to)
			}
			s.rounds.Add(1)
		}
	})
	stop = func() {
		stopped.Store(true)
		sender.Wait()
	}
	s.h.T.Cleanup(stop)
	return stop
}

// flow waits until each stream has been sent some more times.
func (s *streams) flow() {
	s.h.T.Helper()
	enough := s.rounds.Load() + 20
	s.h.Eventually(func() error {
		if s.rounds.Load() < enough {
			return fmt.Errorf("the streams have been sent %d times, want %d", s.rounds.Load(), enough)
		}
		return nil
	})
}

func (s *streams) noneArrived(when string) {
	s.h.T.Helper()
	s.flow()
	for _, one := range s.list {
		if count := one.arrived.Load(); count > 0 {
			s.h.T.Errorf("%s: %d forbidden packets have passed from %s", when, count, one.what)
		}
	}
	if s.h.T.Failed() {
		s.h.T.FailNow()
	}
}

func (s *streams) reset() {
	s.flow()
	for _, one := range s.list {
		one.arrived.Store(0)
	}
}

func (s *streams) allArrive() {
	s.h.T.Helper()
	s.h.Eventually(func() error {
		for _, one := range s.list {
			if one.arrived.Load() == 0 {
				return fmt.Errorf("nothing has passed from %s", one.what)
			}
		}
		return nil
	})
}

// jailPolicy closes jail in both directions, and leaves the others open.
const jailPolicy = `{"version": 1, "rules": [{"name": "jail", "select": {"namespace": "jail"}, "ingress": [], "egress": []}]}`

const (
	flushSubnets = `"subnets": ["10.61.0.0/24", "fd00:61::/64"], "ingress": "open"`
	flushPTP     = `"ingress": "open", "delegates": [{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local",
		"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}], "ranges": [[{"subnet": "10.61.0.0/24"}], [{"subnet": "fd00:61::/64"}]]}},
		{"type": "portmap", "capabilities": {"portMappings": true}}]`
)

// No forbidden packet passes while the tables go, are gone or come back.
func TestVMPolicyHoldsThroughAFlush(t *testing.T) {
	lab.Parallel(t)
	for name, setup := range map[string]struct {
		firewall lab.Firewall
		keys     string
	}{
		"bridge":    {lab.NFTables, flushSubnets + `, "builtin": true`},
		"delegates": {lab.IPTablesLegacy, flushSubnets},
		"ptp":       {lab.IPTablesNFT, flushPTP},
	} {
		t.Run(name, func(t *testing.T) {
			onOneBackend(t, setup.firewall, func(h *lab.Host) { holdsThroughAFlush(h, setup.keys) })
		})
	}
}

// routeFlushSubnets connects the host to a LAN that has routes to the containers.
func routeFlushSubnets(h *lab.Host) {
	h.Connect()
	h.LAN.Sh("ip route add 10.61.0.0/24 via " + lab.HostV4 + "; ip route add fd00:61::/64 via " + lab.HostV6)
}

func holdsThroughAFlush(h *lab.Host, keys string) {
	routeFlushSubnets(h)
	loadBridgeNetfilter(h)
	h.WritePolicy(jailPolicy)
	n := h.Network("apps", lab.PolicyKey, keys)
	free := n.Add(h.Container("free").As("prod/job"))
	showConflistsToCalls(h) // So the two have their guards in different places.
	jail := n.Add(h.Container("jail").As("jail/job"))
	p := &paths{h: h}
	p.open(free.Netns, lab.LANV4, lab.Port, "lan").open(h.LAN, free.IP6(), lab.Port, "free")
	p.open(h.Netns, jail.IP(), lab.Port, "jail").open(h.Netns, jail.IP6(), lab.Port, "jail").try()

	// The jailed container gives its own packets the pass marks.
	jail.Sh(fmt.Sprintf("nft 'add table inet forge; add chain inet forge out { type filter hook output priority 0; }; "+
		"add rule inet forge out mark set %d'", tables.ToContainer|tables.FromContainer))
	forbidden := &streams{h: h}
	forbidden.add(jail.Netns, h.Netns, "10.61.0.1", "fd00:61::1")
	forbidden.add(jail.Netns, h.LAN, lab.LANV4, lab.LANV6)
	forbidden.add(h.LAN, jail.Netns, jail.IP(), jail.IP6())
	// These two send from their listening ports, so that the kernel takes one for the other's reply.
	for port, addrs := range map[int][2]string{6004: {jail.IP(), free.IP()}, 6006: {jail.IP6(), free.IP6()}} {
		inJail, inFree := streamSocket(h, jail.Netns, port), streamSocket(h, free.Netns, port)
		forbidden.between(inJail, inFree, "jail to free", addrs[1], port)
		forbidden.between(inFree, inJail, "free to jail", addrs[0], port)
	}
	stop := forbidden.start()
	forbidden.noneArrived("at first")

	table := policyTable(h)
	// A host's own ruleset keeps the kernel tracking connections.
	faults := []string{"nft 'flush ruleset; add table inet own; add chain inet own c { type filter hook forward priority 0; }; " +
		"add rule inet own c ct state new counter'", "nft flush ruleset", "iptables -F; iptables -t nat -F; iptables -t mangle -F"}
	for _, family := range []string{"inet", "bridge"} {
		if strings.Contains(h.Sh("nft list tables"), family+" "+table) {
			id := family + " " + table
			faults = append(faults, "nft delete table "+id, "nft flush table "+id, "nft 'add table "+id+" { flags dormant; }'")
		}
	}
	for _, fault := range faults {
		h.Sh(fault)
		forbidden.noneArrived("after " + fault)
		operate(h, "repair")
		forbidden.noneArrived("after the repair of " + fault)
	}
	// Neighbours that were lost meanwhile take a moment to be found, and the streams would crowd their queues.
	stop()
	h.Eventually(func() error {
		return errors.Join(h.Reach(jail.IP(), lab.Port, "jail"), h.Reach(jail.IP6(), lab.Port, "jail"),
			free.Reach(lab.LANV4, lab.Port, "lan"), h.LAN.Reach(free.IP6(), lab.Port, "free"))
	})
	forbidden.start()

	// Audit mode has no guard, so there the same streams do pass after a flush.
	applyPolicy(h, inAuditMode(jailPolicy))
	h.Sh("nft flush ruleset")
	forbidden.reset()
	forbidden.allArrive()
}

// policyTable returns the name of the tables of the host's one policy.
func policyTable(h *lab.Host) string {
	_, rest, _ := strings.Cut(h.Sh("nft list tables inet"), "nomad_cni_policy_")
	return "nomad_cni_policy_" + strings.Fields(rest)[0]
}
