// Package mesh tests cluster networks, on several machines and with real Nomad servers. ACLs
// are on, and the agents' token has the documented policy.
package mesh

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	name      = "mesh"
	tokenFile = "/run/lab/token"
	aclPolicy = "mesh"
	dualStack = site.Range4 + ", " + site.Range6

	codeConfig = 7
	codeRetry  = 11
)

// fixture is a site whose router also runs a lone server. Its nodes run no Nomad: tests
// make their CNI calls.
type fixture struct {
	*site.Site
	server *agent.Agent
}

// run gives body a site of its own, whose router passes no ICMP.
func run(t *testing.T, firewall lab.Firewall, body func(f *fixture)) {
	t.Helper()
	if agent.Isolate(t) {
		body(newFixture(t, firewall))
	}
}

// newFixture sets up the sandbox that the caller is in.
func newFixture(t *testing.T, firewall lab.Firewall) *fixture {
	t.Helper()
	f := &fixture{Site: site.New(lab.NewHost(t, firewall))}
	f.FilterICMP()
	f.Serve(lab.Port)
	f.server = agent.StartServer(f.Host, agent.Config{Address: site.East.V4(site.Router), HCL: agent.ACLOn})
	authorize(f.Host, f.server)
	return f
}

func authorize(h *lab.Host, servers ...*agent.Agent) {
	agent.BootstrapACL(servers...)
	agent.Ready(servers...)
	h.Write(tokenFile, servers[0].TokenWith(aclPolicy, agent.DocumentedPolicy(h, "cluster.md"))+"\n", 0o600)
}

// clusterKey returns that member of our entry. more are further members of it.
func clusterKey(ranges string, more ...string) string {
	if !strings.Contains(strings.Join(more, ""), `"nomad"`) {
		more = append(more, fmt.Sprintf(`"nomad": {"address": "http://%s:4646", "tokenFile": %q}`, site.East.V4(site.Router), tokenFile))
	}
	return fmt.Sprintf(`"cluster": {"ranges": [%s], %s}`, ranges, strings.Join(more, ", "))
}

// node plugs in a machine that forwards nothing unasked, and checks reverse paths strictly.
func (f *fixture) node(name string, lan site.LAN, number int) *site.Node {
	f.T.Helper()
	n := f.Node(name, lan, number)
	harden(n)
	n.Serve(lab.Port)
	return n
}

func harden(n *site.Node) {
	n.Sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")
}

// trio is two nodes on one LAN and a third beyond the router, each with a container.
type trio struct {
	*fixture
	network    *lab.Network
	a, b, c    *site.Node
	ca, cb, cc *lab.Container
}

// trio takes members of our entry. The containers are of the job prod/web, and map port 8080.
func (f *fixture) trio(keys ...string) *trio {
	f.T.Helper()
	t := &trio{fixture: f, network: f.Network(name, keys...), a: f.node("a", site.East, 1), b: f.node("b", site.East, 2), c: f.node("c", site.West, 3)}
	site.Join(name, t.nodes()...)
	t.ca, t.cb, t.cc = t.add(t.a, "ca", "prod/web", 8080), t.add(t.b, "cb", "prod/web", 8080), t.add(t.c, "cc", "prod/web", 8080)
	return t
}

func (t *trio) nodes() []*site.Node { return []*site.Node{t.a, t.b, t.c} }

func (t *trio) add(n *site.Node, id, job string, hostPorts ...int) *lab.Container {
	t.T.Helper()
	return n.Add(t.network, n.Container(id, hostPorts...).As(job))
}

// unclaimed returns a subnet of site.Range4 that none of the nodes has.
func unclaimed(nodes ...*site.Node) (subnet netip.Prefix) {
	has := func(n *site.Node) bool { return n.Subnets(name)[0] == subnet }
	for i := 0; !subnet.IsValid() || slices.ContainsFunc(nodes, has); i++ {
		subnet = netip.MustParsePrefix(fmt.Sprintf("10.79.%d.0/24", i))
	}
	return subnet
}

// awaitConnected waits for what the agents do in their own time.
func (f *fixture) awaitConnected(containers ...*lab.Container) {
	f.T.Helper()
	agent.Wait(f.Host, func() error {
		for _, from := range containers {
			for _, to := range containers {
				for _, addr := range site.AddrsOf(to) {
					if _, err := from.Glance(lab.UDP, addr, lab.Port); err != nil {
						return fmt.Errorf("from %s to %s: %w", from.ID, to.ID, err)
					}
				}
			}
		}
		return nil
	})
	f.Must(site.Connected(containers...))
}

func contains(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("%q is missing from:\n%s", phrase, text)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// refuses fails the test unless a command does, with all the phrases.
func (f *fixture) refuses(n *site.Node, args []string, phrases ...string) {
	f.T.Helper()
	out, err := n.TryRun(args[0], args[1:]...)
	if contains(f.T, out, phrases...); err == nil {
		f.T.Errorf("%q has succeeded on %s", args, n.Name)
	}
}
