package integration

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
)

var policyRounds = flag.Int("policy-rounds", 3, "random policies for each firewall in TestPolicyOracle")

// ptpLink is a ptp entry for both families.
const ptpLink = `{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
	"ranges": [[{"subnet": "10.3.0.0/29"}], [{"subnet": "fd00:3::/125"}]]}}`

// otherPort is a second port on which the containers of these tests answer.
const otherPort = lab.Port + 1

// tenant is a running container, and what the oracle knows of it.
type tenant struct {
	*lab.Container
	identity oracle.End
	network  *lab.Network
}

// A dozen containers on a bridge, on ptp and behind the drop-in. The pools are small, so
// that addresses pass from one job to another.
func TestPolicyOracle(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		seed := *soakSeed + uint64(len(h.Firewall))
		h.T.Logf("seed %d", seed)
		random := rand.New(rand.NewPCG(seed, seed))
		h.Connect()
		h.LAN.Sh("ip route add 10.0.0.0/8 via " + lab.HostV4 + "; ip route add 172.26.0.0/16 via " + lab.HostV4 + "; ip route add fd00::/16 via " + lab.HostV6)
		h.Serve(lab.Port)
		for _, n := range []*lab.Netns{h.Netns, h.LAN, h.Far} {
			n.Serve(otherPort)
		}
		h.Sh("echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables; echo 0 >/proc/sys/net/bridge/bridge-nf-call-ip6tables")
		installDropIn(h, lab.PolicyKey, openIngress)
		bridged := func(builtin bool) *lab.Network {
			return h.Network("apps", lab.PolicyKey, openIngress, fmt.Sprintf(`"builtin": %t, "subnets": ["10.1.0.0/28", "fd00:1::/124"]`, builtin))
		}
		builtin, routed, dropIn := bridged(true), h.Network("routed", lab.PolicyKey, openIngress, delegates(ptpLink, portmap)), h.Conflist(nomadBridge)
		networks := []*lab.Network{builtin, bridged(false), routed, dropIn}

		policy, made := oracle.RandomPolicy(random, 6), 0
		h.WritePolicy(policy.String())
		tenants := make([]*tenant, 12)
		newTenant := func(n *lab.Network, hostPorts ...int) *tenant {
			made++
			c := &tenant{h.Container(fmt.Sprint("c", made), hostPorts...), oracle.RandomContainer(random), n}
			c.Serve(otherPort)
			c.Args = c.identity.Args()
			return c
		}
		replace := func(slots []int) {
			old := make([]*tenant, len(slots))
			for i, slot := range slots {
				old[i], tenants[slot] = tenants[slot], newTenant(networks[slot%len(networks)], firstOwnPort+slot)
			}
			together(h, len(slots), func(i int) (err error) {
				if old[i] != nil {
					err = old[i].network.TryDel(old[i].Container)
				}
				return errors.Join(err, tenants[slots[i]].network.TryAdd(tenants[slots[i]].Container))
			})
		}
		replace(random.Perm(len(tenants)))

		var open, closed int
		for round := 0; round < *policyRounds && !h.T.Failed(); round++ {
			if round > 0 {
				policy = oracle.RandomPolicy(random, oracle.OneOf(random, 4, 8, 24))
				h.WritePolicy(policy.String())
				// If no command reads it, the next ADD must.
				if command := [][]string{nil, {"policy", "apply"}, {"repair"}}[round%3]; command != nil {
					operate(h, command...)
				}
				replace(random.Perm(len(tenants))[:4])
			}
			// Not through the stock bridge plugin. Its ADD sets the bridge's MAC again, on which
			// the kernel forgets the bridge's neighbours, and drops what is queued for them.
			passerBy := newTenant([]*lab.Network{builtin, routed}[round%2])
			checks := oracleChecks(h, random, policy, tenants)
			together(h, 2, func(worker int) error {
				if worker == 0 {
					return errors.Join(passerBy.network.TryAdd(passerBy.Container), passerBy.network.TryDel(passerBy.Container))
				}
				answering, err := oracle.RunAll(checks)
				open, closed = open+answering, closed+len(checks)-answering
				return err
			})
			check := oracle.OneOf(random, checks...)
			if check.From != h.Netns {
				verdict := map[bool]string{true: "allowed", false: "denied"}[check.Open]
				contains(h, operate(h, "policy", "explain", check.Client, check.Host, fmt.Sprint(check.Port, "/", check.Protocol)), verdict+": ")
			}
			equal(h, "what repair would do", operate(h, "repair", "--dry-run"), "Nothing to mend.\n")
			if h.T.Failed() {
				h.T.Logf("round %d, under %s", round, policy)
			}
		}
		h.T.Logf("%d open and %d closed paths", open, closed)
		if open < closed/20 || closed < open/20 {
			h.T.Error("the policies hardly test one of the two")
		}
	})
}

// oracleChecks tries every pair on TCP and UDP, directly and through a host port. Which
// family and which port is left to chance.
func oracleChecks(h *lab.Host, random *rand.Rand, policy oracle.Policy, tenants []*tenant) (checks []oracle.Check) {
	type party struct {
		*lab.Netns
		oracle.End
		// addrs holds the IPv4 and the IPv6 address.
		addrs    [2]string
		hostPort int
	}
	host := [2]string{lab.HostV4, lab.HostV6}
	parties := []party{{h.Netns, oracle.End{Host: true}, host, 0}, {h.LAN, oracle.End{}, [2]string{lab.LANV4, lab.LANV6}, 0}, {h.Far, oracle.End{}, [2]string{lab.FarV4, lab.FarV6}, 0}}
	for _, c := range tenants {
		parties = append(parties, party{c.Netns, c.identity, [2]string{c.IP(), c.IP6()}, c.Mappings[0].HostPort})
	}
	for _, from := range parties {
		for _, to := range parties {
			if from.Netns == to.Netns || (!from.Container && !to.Container) {
				continue
			}
			for _, way := range []string{"tcp direct", "udp direct", "tcp mapped", "udp mapped"} {
				family := random.IntN(2)
				if from.addrs[1] == "" || to.addrs[1] == "" {
					family = 0
				}
				from.Addr, to.Addr = from.addrs[family], to.addrs[family]
				port := oracle.OneOf(random, lab.Port, otherPort)
				check := oracle.Check{From: from.Netns, Client: from.Addr, Host: to.Addr, Protocol: lab.Protocol(way[:3]), Port: port, Server: to.Name, Ends: fmt.Sprint(from.End, to.End)}
				if strings.HasSuffix(way, "mapped") {
					check.Host, check.Port, port = host[family], to.hostPort, lab.Port
				}
				if check.Open = policy.Allows(from.End, to.End, check.Protocol, port); check.Port != 0 {
					checks = append(checks, check)
				}
			}
		}
	}
	return checks
}
