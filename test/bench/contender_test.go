package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/test/lab"
)

// contender is one way to attach a container.
type contender string

const (
	stock    contender = "stock"
	netavark contender = "netavark"
	iptables contender = "iptables"
	nftables contender = "nftables"
	// These two have the key "builtin".
	builtinIPTables contender = "builtin-iptables"
	builtinNFTables contender = "builtin-nftables"
	// routed is builtinNFTables with the key "routed".
	routed contender = "routed"
	floor  contender = "floor"
)

var allContenders = []contender{stock, netavark, iptables, nftables, builtinIPTables, builtinNFTables, routed, floor}

func (c contender) ours() bool { return c == iptables || c == nftables || c.builtin() }

func (c contender) builtin() bool { return c == builtinIPTables || c == builtinNFTables || c == routed }

// keys returns the members of our entry that make it this contender.
func (c contender) keys() string {
	if c == routed {
		return builtinNFTables.keys() + `, "routed": true`
	}
	return fmt.Sprintf(`"backend": %q, "builtin": %t`, strings.TrimPrefix(string(c), "builtin-"), c.builtin())
}

func (c contender) title() string {
	return map[contender]string{
		stock: "stock chain", netavark: "netavark", iptables: "ours, iptables", nftables: "ours, nftables",
		builtinIPTables: "builtin, iptables", builtinNFTables: "builtin, nftables", routed: "routed", floor: "floor",
	}[c]
}

// verb is a CNI command.
type verb string

const (
	add verb = "ADD"
	del verb = "DEL"
)

// container is a namespace, and what a runtime remembers of it.
type container struct {
	*lab.Netns
	mappings []lab.Mapping
	// address is for netavark and the floor, which leave IPAM to their caller.
	address netip.Addr
	// args is CNI_ARGS.
	args string
	// result is what the last ADD printed.
	result []byte
}

func (c *container) lastPort() int { return c.mappings[len(c.mappings)-1].HostPort }

// runner runs a prepared process to its end.
type runner func(*exec.Cmd) error

// driver makes one whole call, and returns the time for which its processes ran.
type driver interface {
	call(v verb, c *container, run runner) (time.Duration, error)
}

const (
	subnet  = "172.26.80.0/20"
	gateway = "172.26.80.1"

	// stockPlugins is the list behind Nomad's bridge mode.
	stockPlugins = `[
		{"type": "loopback"},
		{"type": "bridge", "bridge": "bench0", "isGateway": true, "ipMasq": true, "forceAddress": true,
		 "ipam": {"type": "host-local", "ranges": [[{"subnet": "` + subnet + `"}]], "routes": [{"dst": "0.0.0.0/0"}]}},
		{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"},
		{"type": "portmap", "capabilities": {"portMappings": true}, "snat": true}]`

	ourPlugins = `[{"type": "nomad-bridge-cni", "capabilities": {"portMappings": true},
		%s, "subnets": ["` + subnet + `"]}]`
)

func (c contender) driver(h *lab.Host) driver {
	if c == netavark {
		h.Must(os.MkdirAll(netavarkState, 0o700))
		return netavarkDriver{h}
	}
	if c == floor {
		return newFloor(h)
	}
	d, list := cniDriver{h: h, dir: lab.StockDir()}, stockPlugins
	if c.ours() {
		d.dir, list = lab.BinDir(), fmt.Sprintf(ourPlugins, c.keys())
	}
	h.Must(json.Unmarshal([]byte(list), &d.plugins))
	return d
}

// timeProcess returns a process's output, and the time from its start to its exit.
func timeProcess(cmd *exec.Cmd, input []byte, run runner) ([]byte, time.Duration, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(input), &stdout, &stderr
	start := time.Now()
	err := run(cmd)
	took := time.Since(start)
	if err != nil {
		err = fmt.Errorf("%s: %w: %s%s", filepath.Base(cmd.Path), err, &stdout, &stderr)
	}
	return stdout.Bytes(), took, err
}

// cniDriver runs a list as a runtime does. It is not libcni, whose result cache
// and JSON work would count against the CNI contenders alone.
type cniDriver struct {
	h       *lab.Host
	dir     string
	plugins []map[string]json.RawMessage
}

func (d cniDriver) call(v verb, c *container, run runner) (time.Duration, error) {
	mappings, err := json.Marshal(c.mappings)
	if err != nil {
		return 0, err
	}
	plugins := slices.Clone(d.plugins)
	if v == del {
		slices.Reverse(plugins)
	}
	var total time.Duration
	for _, plugin := range plugins {
		config := maps.Clone(plugin)
		config["cniVersion"], config["name"] = []byte(`"1.0.0"`), []byte(`"bench"`)
		if config["capabilities"] != nil {
			config["runtimeConfig"] = d.h.JSON(map[string]json.RawMessage{"portMappings": mappings})
		}
		if c.result != nil {
			config["prevResult"] = c.result
		}
		cmd := d.h.Command(filepath.Join(d.dir, strings.Trim(string(config["type"]), `"`)))
		cmd.Env = append(os.Environ(), "CNI_COMMAND="+string(v), "CNI_CONTAINERID="+c.Name, "CNI_NETNS="+c.File,
			"CNI_IFNAME=eth0", "CNI_ARGS="+c.args, "CNI_PATH="+lab.BinDir()+":"+lab.StockDir())
		out, took, err := timeProcess(cmd, d.h.JSON(config), run)
		if err != nil {
			return 0, err
		}
		if total += took; v == add {
			c.result = out
		}
	}
	return total, nil
}

const (
	netavarkState = "/run/netavark"

	netavarkInput = `{"container_id": %[1]q, "container_name": %[1]q, "port_mappings": [%[2]s],
		"networks": {"bench": {"interface_name": "eth0", "static_ips": [%[3]q]}},
		"network_info": {"bench": {"name": "bench", "id": "%064[4]d", "driver": "bridge", "network_interface": "bench0",
			"subnets": [{"subnet": "` + subnet + `", "gateway": "` + gateway + `"}],
			"ipv6_enabled": false, "internal": false, "dns_enabled": false, "ipam_options": {"driver": "host-local"}}}}`
)

// netavarkDriver runs netavark as Podman does, without DNS.
type netavarkDriver struct{ h *lab.Host }

func (d netavarkDriver) call(v verb, c *container, run runner) (time.Duration, error) {
	ports := make([]string, len(c.mappings))
	for i, m := range c.mappings {
		ports[i] = fmt.Sprintf(`{"host_ip": "", "host_port": %d, "container_port": %d, "protocol": %q, "range": 1}`,
			m.HostPort, m.ContainerPort, m.Protocol)
	}
	command := map[verb]string{add: "setup", del: "teardown"}[v]
	cmd := d.h.Command(netavarkPath(), "--config", netavarkState, "--rootless=false", command, c.File)
	cmd.Env = append(os.Environ(), "NETAVARK_FW=nftables")
	_, took, err := timeProcess(cmd, fmt.Appendf(nil, netavarkInput, c.Name, strings.Join(ports, ", "), c.address, 1), run)
	return took, err
}
