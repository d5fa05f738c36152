package integration

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	gocni "github.com/containerd/go-cni"

	"nomad-bridge-cni/test/lab"
)

func TestSmallestConflistThroughCnitool(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		clean := h.Baseline(h.Shipped("bridge"))
		c := h.Container("web")
		cnitool := func(command string) string {
			return h.Sh(`NETCONFPATH=` + lab.ConfDir + ` CNI_PATH=` + strings.Join(h.Path, ":") + ` CAP_ARGS='{"portMappings": [
				{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}, {"hostPort": 8080, "containerPort": 80, "protocol": "UDP"}]}' ` +
				filepath.Join(lab.StockDir(), "cnitool") + " " + command + " apps " + c.File)
		}
		first := cnitool("add")
		h.Must(json.Unmarshal([]byte(first), &c.Result))
		equal(h, "address", c.IP(), "172.26.80.3")
		equal(h, "sandbox", c.Result.Interfaces[*c.Result.IPs[0].Interface].Sandbox, c.File)
		equal(h, "routes", len(c.Result.Routes), 1)
		answers(h, 8080, c)
		h.Reaches(c.IP(), lab.Port, "web")
		c.Reaches(localhost, lab.Port, "web")
		c.Reaches(lab.FarV4, lab.Port, "far")

		attached := h.Snapshot()
		equal(h, "repeated ADD", cnitool("add"), first)
		cnitool("check")
		h.Unchanged(attached)
		cnitool("del")
		cnitool("del")
		h.Unchanged(clean)
		bare(h, c)
		h.LAN.Misses(lab.HostV4, 8080)
	})
}

func loadGoCNI(h *lab.Host, n *lab.Network) gocni.CNI {
	h.T.Helper()
	library, err := gocni.New(gocni.WithPluginDir(h.Path), gocni.WithInterfacePrefix("eth"))
	h.Must(err)
	h.Must(library.Load(gocni.WithConfListFile(n.File)))
	return library
}

func TestThroughGoCNI(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		n := h.Shipped("dual-stack")
		clean := h.Baseline(n)
		c, library, ctx := h.Container("alloc"), loadGoCNI(h, n), h.T.Context()
		ports := gocni.WithCapabilityPortMap([]gocni.PortMapping{
			{HostPort: 8080, ContainerPort: lab.Port, Protocol: "tcp"}, {HostPort: 8080, ContainerPort: lab.Port, Protocol: "udp"},
		})
		res, err := library.Setup(ctx, c.ID, c.File, ports, gocni.WithLabels(map[string]string{"NOMAD_JOB_ID": "a=b"}))
		h.Must(err)
		ips := res.Interfaces["eth0"].IPConfigs
		if len(ips) != 2 || ips[0].IP.To4() == nil || ips[1].IP.To4() != nil {
			h.T.Fatalf("want IPv4 and then IPv6 on eth0, got %+v", ips)
		}
		answers(h, 8080, c)
		h.LAN.Reaches(lab.HostV6, 8080, c.Name)
		h.Reaches(ips[1].IP.String(), lab.Port, c.Name)
		c.Reaches(lab.FarV6, lab.Port, "far")
		h.Must(library.Check(ctx, c.ID, c.File, ports))
		h.Must(library.Remove(ctx, c.ID, c.File, ports))
		h.Unchanged(clean)
	})
}

func TestShippedConflists(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		// All at once, as in a configuration directory that holds the examples.
		for i, name := range []string{"bridge", "bridge-nftables", "dual-stack", "fast", "macvlan", "two-interfaces"} {
			c := h.Shipped(name).Add(h.Container(name, 8000+i))
			answers(h, 8000+i, c)
			h.Reaches(c.IP(), lab.Port, name)
			c.Reaches(lab.FarV4, lab.Port, "far")
		}
	})
}

func TestVMShippedIPvlan(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.NeedLink("ipvlan")
		h.Connect()
		n := h.Shipped("ipvlan")
		clean := h.Baseline(n)
		c := n.Add(h.Container("web", 8080))
		answers(h, 8080, c)
		h.Reaches(c.IP(), lab.Port, "web")
		h.Far.Reaches(c.IP(), lab.Port, "web")
		n.Del(c)
		h.Unchanged(clean)
		bare(h, c)
	})
}

func TestEverySpecVersionWithOldAndNewDelegates(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		old := filepath.Join(lab.Root(), "build", "cni-old")
		if _, err := os.Stat(old); err != nil {
			h.T.Fatal("the distribution's plugins are missing; run `make test`")
		}
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "firewall", "ingressPolicy": "same-bridge"}`, portmap,
			`{"type": "tuning", "sysctl": {"net.core.somaxconn": "777"}}`))
		for _, dir := range []string{lab.StockDir(), old} {
			h.Path[2] = dir
			clean := h.Baseline(n)
			for _, version := range []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"} {
				c := h.Container(filepath.Base(dir)+version, 8080)
				call := func(command string) *lab.Call { return n.Call(command, c).Set("cniVersion", `"`+version+`"`) }
				var res struct {
					CNIVersion string
					IPs        []struct{ Version string }
				}
				h.Must(json.Unmarshal(call("ADD").Must(), &res))
				equal(h, "version of the result", res.CNIVersion, version)
				equal(h, "ips[].version, which only 0.x has", res.IPs[0].Version == "4", version < "1")
				equal(h, "tuning", c.Sh("cat /proc/sys/net/core/somaxconn"), "777\n")
				answers(h, 8080, c)
				for command, since := range map[string]string{"CHECK": "0.4.0", "STATUS": "1.1.0", "GC": "1.1.0"} {
					if _, err := call(command).Run(); version < since {
						h.Refused(err, codeVersion, since)
					} else {
						h.Must(err)
					}
				}
				lacks(h, recordOf(h, c), "warnings")
				call("DEL").Must()
				h.Unchanged(clean)
			}
		}
	})
}

func TestVersion(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), lab.Binary()).CombinedOutput()
	if err != nil || !regexp.MustCompile(`^nomad-bridge-cni v\d+\.\d+\.\d+\S*\n$`).Match(out) {
		t.Errorf("with no arguments: %q, %v", out, err)
	}
	cmd := exec.CommandContext(t.Context(), lab.Binary())
	cmd.Env, cmd.Stdin = []string{"CNI_COMMAND=VERSION"}, strings.NewReader(`{"cniVersion": "0.4.0"}`)
	out, err = cmd.Output()
	if want := `{"cniVersion":"0.4.0","supportedVersions":["0.3.0","0.3.1","0.4.0","1.0.0","1.1.0"]}` + "\n"; err != nil || string(out) != want {
		t.Errorf("VERSION: %s, %v", out, err)
	}

	// As at a terminal, where standard input never ends.
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer writer.Close()
	cmd = exec.CommandContext(t.Context(), lab.Binary())
	cmd.Env, cmd.Stdin = []string{"CNI_COMMAND=VERSION"}, reader
	if out, err = cmd.Output(); err != nil || !strings.HasPrefix(string(out), `{"cniVersion":"1.1.0"`) {
		t.Errorf("VERSION without input: %s, %v", out, err)
	}
}

func TestStatus(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("tiny", `"subnets": ["10.1.0.0/30"]`)
		status := n.Call("STATUS", nil).Set("cniVersion", `"1.1.0"`)
		n.Add(h.Container("only"))
		status.Must() // a full pool must not block Nomad's teardown
		remove := h.Shadow("host-local", `echo '{"code": 50, "msg": "ipam is down"}'; exit 1`)
		_, err := status.Run()
		h.Refused(err, codeUnavailable, "ipam is down")
		remove()
		_, err = status.Setenv("CNI_PATH", "/run/nowhere").Run()
		h.Refused(err, codeUnavailable, "bridge", "/run/nowhere")
	})
}

func TestRepeatedAddTakesNewPorts(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		n := h.Network("apps")
		clean := h.Baseline(n)
		c := n.Add(h.Container("web", 8080))
		first := c.Result
		c.Mappings = lab.Ports("", 8081)
		if n.Add(c); !reflect.DeepEqual(c.Result, first) {
			h.T.Errorf("got %v, want %v", c.Result, first)
		}
		answers(h, 8081, c)
		h.Misses(localhost, 8080)
		c.Mappings = nil
		n.Add(c)
		h.Misses(localhost, 8081)
		n.Del(c)
		h.Unchanged(clean)
	})
}

func TestOneContainerTwiceOnOneNetwork(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", delegates(`{"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}}`, portmap))
		clean := h.Baseline(n)
		first := n.Add(h.Container("web", 8080))
		first.Sysctl("net/ipv4/conf/all/arp_ignore", "1") // each interface answers for itself
		second := *first
		second.IfName, second.Mappings = "eth1", lab.Ports("", 8081)
		n.Add(&second)
		answers(h, 8080, first)
		answers(h, 8081, first)
		n.Del(&second)
		answers(h, 8080, first)
		h.Misses(localhost, 8081)
		n.Del(first)
		h.Unchanged(clean)
	})
}
