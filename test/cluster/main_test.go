// Package cluster tests nomad-cluster-ipam against real Nomad servers and clients,
// each on a machine of its own, with ACLs on and the documented policy.
package cluster

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// The error codes that the plugin documents.
const (
	codeConfig       = 7
	codeRetry        = 11
	codeAddressTaken = 103
	codeNoAddress    = 104
	codeNoLease      = 105
)

const tokenFile = "/run/lab/token"

func binary() string { return filepath.Join(lab.BinDir(), "nomad-cluster-ipam") }

// site is one LAN. The sandbox's own host is its switch, its router and a neighbour.
type site struct {
	*lab.Host
	token string
}

func newSite(t *testing.T) *site {
	t.Helper()
	s := &site{Host: lab.NewHost(t, lab.IPTablesNFT)}
	s.Sh(`ip link add lan address 02:00:00:00:00:fe type bridge mcast_snooping 0
		echo 0 >/proc/sys/net/ipv6/conf/lan/accept_dad
		ip addr add ` + lab.RouterV4 + `/24 dev lan
		ip addr add ` + lab.RouterV6 + `/64 dev lan nodad
		ip link set lan up`)
	return s
}

// machine plugs a new host into the LAN, and returns it with its address.
func (s *site) machine(name string, number int) (*agent.Machine, string) {
	m, addr := agent.NewMachine(s.Host, s.NewNetns(name)), fmt.Sprintf("192.0.2.%d", number)
	s.Sh(fmt.Sprintf("ip link add %[1]s up master lan type veth peer name eth0 netns %[1]s", name))
	m.Sh("ip addr add " + addr + "/24 dev eth0; ip link set eth0 up; ip route add default via " + lab.RouterV4)
	return m, addr
}

// server starts a lone server on the sandbox's own host.
func (s *site) server(config agent.Config) *agent.Agent {
	config.Address, config.HCL = lab.RouterV4, agent.ACLOn+config.HCL
	server := agent.StartServer(s.Host, config)
	s.authorize(server)
	return server
}

// authorize fills tokenFile with a token that has the documented policy alone.
func (s *site) authorize(servers ...*agent.Agent) {
	agent.BootstrapACL(servers...)
	agent.Ready(servers...)
	s.token = servers[0].TokenWith("ipam", agent.DocumentedPolicy(s.Host, "cluster-ipam.md"))
	s.Write(tokenFile, s.token+"\n", 0o600)
}

// operate runs an operator command on a machine.
func (s *site) operate(m *agent.Machine, n *lab.Network, args ...string) (string, error) {
	out, err := m.Command(append([]string{binary(), "--config", lab.ConfDir, "--network", n.List.Name}, args...)...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%v: %w: %s", args, err, out)
	}
	return string(out), err
}

func (s *site) mustOperate(m *agent.Machine, n *lab.Network, args ...string) string {
	s.T.Helper()
	out, err := s.operate(m, n, args...)
	s.Must(err)
	return out
}

// lease is a row of `list --json`.
type lease struct {
	Address, State string
	Name           struct{ Namespace, Label string }
	Holder         struct{ Container, Node, Job string }
}

// leases returns a network's leases by address.
func (s *site) leases(m *agent.Machine, n *lab.Network) map[string]lease {
	s.T.Helper()
	var list []lease
	s.Must(json.Unmarshal([]byte(s.mustOperate(m, n, "list", "--json")), &list))
	leases := map[string]lease{}
	for _, l := range list {
		leases[l.Address] = l
	}
	return leases
}

func equal[T comparable](s *site, what string, got, want T) {
	s.T.Helper()
	if got != want {
		s.T.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func (s *site) contains(text string, phrases ...string) {
	s.T.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			s.T.Errorf("%q is missing from:\n%s", phrase, text)
		}
	}
}
