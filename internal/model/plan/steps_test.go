package plan_test

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/plan"
)

func TestWhichDelegatesRun(t *testing.T) {
	for _, c := range []struct {
		host       func(*host)
		keys, want string
		stockRules bool
	}{
		{nil, shorthand, "bridge@eth0", false},
		{onIPTables, shorthand, "bridge@eth0 portmap@eth0", false},
		{onIPTables, shorthand + `, "backend": "nftables"`, "bridge@eth0", false},
		{nil, delegates(gateway, `{"type": "portmap", "backend": "iptables"}`), "bridge@eth0 portmap@eth0", false},
		{nil, delegates(gateway, `{"type": "portmap", "conditionsV4": ["-s", "192.0.2.0/24"]}`), "bridge@eth0 portmap@eth0", false},
		{nil, delegates(gateway, `{"type": "firewall", "backend": "firewalld"}`), "bridge@eth0 firewall@eth0", true},
		{nil, delegates(gateway, `{"type": "firewall", "backend": "iptables"}`), "bridge@eth0", false},
		{nil, delegates(gateway, `{"type": "firewall", "ingressPolicy": "same-bridge"}`), "bridge@eth0 firewall@eth0", true},
		{nil, delegates(`{"type": "vendor", `+ipam+`}`, firewall), "vendor@eth0 firewall@eth0", true},
		{nil, delegates(`{"type": "ptp", "ipMasq": true, "ipMasqBackend": "iptables", ` + ipam + `}`), "ptp@eth0", true},
		// Ports lead to the interface that the host can reach.
		{onIPTables, delegates(macvlan, `{"type": "ptp", "ifName": "net1", `+ipam+`}`, `{"type": "tuning"}`, portMap), "macvlan@eth0 ptp@net1 tuning@eth0 portmap@net1", false},
	} {
		rec := plan.New(parse(t, c.keys), call, newHost(c.host)).Intent(model.NoSandbox, nil)
		var steps []string
		for _, step := range rec.Steps {
			steps = append(steps, step.Type+"@"+step.IfName)
		}
		if got := strings.Join(steps, " "); got != c.want || rec.StockRules != c.stockRules {
			t.Errorf("%s: got %s with stock rules %t, want %s with %t", c.keys, got, rec.StockRules, c.want, c.stockRules)
		}
	}
}

// Stock portmap runs before the transaction that brings new limits into force.
func TestPortsDoNotOpenBeforeNewLimits(t *testing.T) {
	const limited = shorthand + `, "allowFrom": ["192.0.2.0/24"]`
	for _, c := range []struct {
		stored, next string
		byStock      bool
	}{
		{shorthand, limited, false},
		{limited, limited, true},
		{limited, shorthand, true},
	} {
		h := newHost(onIPTables)
		h.stored = &plan.New(parse(t, c.stored), call, h).Network
		steps := plan.New(parse(t, c.next, ports("tcp", 8080)), call, h).Steps(nil)
		hasPort := bytes.Contains(steps[len(steps)-1].Config, []byte("8080"))
		if hasPort != c.byStock {
			t.Errorf("from %s to %s: stock portmap is given the port: %t", c.stored, c.next, hasPort)
		}
	}
}

func TestWhatTheLastDelegateIsGiven(t *testing.T) {
	const (
		bridge = `"type": "bridge", "bridge": "br0", "isGateway": true, "ipMasq": false, "hairpinMode": true, "mtu": 1450, ` + ipam
		stock  = `"type": "portmap", "backend": "iptables", "externalSetMarkChain": "CNI-HOSTPORT-SETMARK"`
	)
	var many []int
	for i := range 33 {
		many = append(many, 8000+i)
	}
	for name, c := range map[string]struct {
		keys   []string
		prefer string
		want   string
	}{
		"bridge":               {[]string{delegates(gateway)}, "", bridge},
		"a preferred address":  {[]string{delegates(gateway)}, "10.1.0.7", bridge + `, "runtimeConfig": {"ips": ["10.1.0.7"]}`},
		"one of another range": {[]string{delegates(gateway)}, "10.2.0.7", bridge},
		"a requested one, once": {
			[]string{delegates(gateway), `"args": {"cni": {"ips": ["10.1.0.9/24"]}}`}, "10.1.0.7",
			bridge + `, "args": {"cni": {}}, "runtimeConfig": {"ips": ["10.1.0.9"]}`,
		},
		"macvlan": {[]string{delegates(macvlan)}, "", `"type": "macvlan", "master": "uplink0", ` + ipam},
		"an unknown plugin": {
			[]string{delegates(`{"type": "vendor", "ipMasq": true, "capabilities": {"mac": true, "ips": false}, ` + ipam + `}`), `"runtimeConfig": {"mac": "m", "ips": []}`}, "",
			`"type": "vendor", "ipMasq": true, "runtimeConfig": {"mac": "m"}, ` + ipam,
		},
		"portmap": {
			[]string{delegates(gateway, `{"type": "portmap", "markMasqBit": 5}`), ports("udp", 53)}, "",
			stock + `, "runtimeConfig": {"portMappings": [{"protocol": "17", "hostPort": 53, "containerPort": 80}]}`,
		},
		"portmap with more ports than it is quick at": {[]string{delegates(gateway, portMap), ports("tcp", many...)}, "", stock},
		"portmap behind a host-side link":             {[]string{delegates(macvlan, portMap), `"hostAccess": {}`}, "", stock + `, "snat": false`},
	} {
		prefer, _ := netip.ParseAddr(c.prefer) // the zero address is in no range
		steps := plan.New(parse(t, c.keys...), call, newHost(onIPTables)).Steps([]netip.Addr{prefer})
		same(t, name, decode(t, steps[len(steps)-1].Config), decode(t, []byte(`{"name": "apps", `+c.want+`}`)))
	}
}

func decode(t *testing.T, data []byte) (object map[string]any) {
	t.Helper()
	if err := json.Unmarshal(data, &object); err != nil {
		t.Fatalf("%s: %v", data, err)
	}
	return object
}

func TestFirstStepPredictsThePlan(t *testing.T) {
	withArgs := call
	withArgs.Args = "IP=10.1.0.9;NOMAD_JOB_ID=a=b;NOMAD_NAMESPACE=prod"
	for keys, predictable := range map[string]bool{
		shorthand: true,
		delegates(`{"type": "macvlan", "ifName": "net1", ` + ipam + `}`): true,
		delegates(`{"type": "macvlan", "ipam": {"type": "dhcp"}}`):       false,
		delegates(`{"type": "vendor", ` + ipam + `}`):                    false,
	} {
		cfg := parse(t, keys)
		predicted, ok := plan.FirstStep(cfg, withArgs)
		same(t, keys, ok, predictable)
		if ok {
			step := plan.New(cfg, withArgs, newHost()).Steps(nil)[0]
			step.Config = nil
			same(t, keys, predicted, step)
			same(t, keys, step.Args, "IgnoreUnknown=true;NOMAD_NAMESPACE=prod")
		}
	}
}
