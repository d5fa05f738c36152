package cluster

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// ranges4 is the LAN's addresses from .100 to .last.
func ranges4(last int) string { return `"ranges": [` + set4(last) + `]` }

var dualStack = `"ranges": [` + set4(110) + `,
	[{"subnet": "2001:db8:1::/64", "rangeStart": "2001:db8:1::100", "rangeEnd": "2001:db8:1::110", "gateway": "` + lab.RouterV6 + `"}]]`

func set4(last int) string {
	return fmt.Sprintf(`[{"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100", "rangeEnd": "192.0.2.%d", "gateway": %q}]`, last, lab.RouterV4)
}

// macvlan returns a stock macvlan entry. keys are members of its ipam object, and
// may replace the address and the token file.
func macvlan(keys ...string) string {
	keys = append([]string{`"type": "nomad-cluster-ipam", "address": "http://` + lab.RouterV4 + `:4646", "tokenFile": "` + tokenFile + `"`}, keys...)
	return `{"type": "macvlan", "mode": "bridge", "ipam": {` + strings.Join(keys, ", ") + `}}`
}

// stock makes a network of the stock macvlan plugin alone.
func (s *site) stock(name string, keys ...string) *lab.Network {
	return s.Conflist(fmt.Sprintf(`{"cniVersion": "1.1.0", "name": %q, "plugins": [%s]}`, name, macvlan(keys...)))
}

const releasedDir = "/run/lab/released"

// call is one run of a plugin on a machine.
type call struct {
	on       *agent.Machine
	network  *lab.Network
	id, args string
	// container, if set, makes the call go to the network's own plugin, and not
	// straight to IPAM. Its ID stands in for id.
	container *lab.Container
	// keys are added to the configuration.
	keys map[string]string
	// stockDir, if set, holds the stock plugin to call.
	stockDir string
	// released sends the call to the last release's IPAM plugin, in releasedDir.
	released bool
}

// container makes a container whose namespace every machine can reach.
func (s *site) container(id string) *lab.Container {
	c := s.Container(id)
	shared := "/run/lab/netns-" + id
	// A mount would not show on machines made earlier, but a descriptor of ours does.
	file, err := os.Open(c.File)
	s.Must(err)
	s.T.Cleanup(func() { _ = file.Close() })
	s.Must(os.Symlink(fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), file.Fd()), shared))
	c.File = shared
	return c
}

// try runs a command, and checks that the token shows in none of its output.
func (s *site) try(command string, c call) ([]byte, error) {
	prepared := c.network.Call(command, c.container).Setenv("CNI_ARGS", c.args)
	if c.container == nil {
		prepared.Program = binary()
		prepared.Setenv("CNI_CONTAINERID", c.id).Setenv("CNI_IFNAME", "eth0").Setenv("CNI_NETNS", "/run/netns/"+c.id)
	} else if plugin := c.network.List.Plugins[0].Network.Type; plugin == "macvlan" || plugin == "ipvlan" {
		prepared.Program = cmp.Or(c.stockDir, lab.StockDir()) + "/" + plugin
	}
	if c.released {
		prepared.Program = releasedDir + "/nomad-cluster-ipam"
	}
	for key, value := range c.keys {
		prepared.Set(key, value)
	}
	var stderr bytes.Buffer
	local, cmd := prepared.Cmd(), cmp.Or(c.on, agent.Local(s.Host)).Command(prepared.Program)
	cmd.Stdin, cmd.Env, cmd.Stderr = local.Stdin, local.Env, &stderr
	out, err := lab.Output(cmd)
	if strings.Contains(string(out)+stderr.String(), s.token) {
		s.T.Errorf("%s printed the token:\n%s%s", command, out, stderr.String())
	}
	return out, err
}

func (s *site) must(command string, c call) []byte {
	s.T.Helper()
	out, err := s.try(command, c)
	s.Must(err)
	return out
}

// add returns the addresses of a successful ADD, with commas between them.
func (s *site) add(c call) string {
	s.T.Helper()
	var result current.Result
	s.Must(json.Unmarshal(s.must("ADD", c), &result))
	var addrs []string
	for _, ip := range result.IPs {
		addrs = append(addrs, ip.Address.IP.String())
	}
	return strings.Join(addrs, ",")
}

func (s *site) refused(c call, code uint, phrases ...string) {
	s.T.Helper()
	_, err := s.try("ADD", c)
	s.Refused(err, code, phrases...)
}
