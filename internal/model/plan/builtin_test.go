package plan_test

import (
	"fmt"
	"testing"

	"nomad-bridge-cni/internal/model/plan"
)

func TestBuiltinLeavesUnimplementedKeysToStock(t *testing.T) {
	const ranges = `"ranges": [[{"subnet": "10.1.0.0/24"}]]`
	for _, c := range []struct{ bridge, ipam, portmap, want string }{
		{ipam: ranges, want: "[] []"},
		{bridge: `"VLAN": 0, "macspoofchk": false, "other": null,`, ipam: ranges, portmap: `"conditionsV4": [],`, want: "[] []"},
		{bridge: `"vlan": 7,`, ipam: ranges, want: "[delegates[0].vlan] [bridge host-local]"},
		{bridge: `"future": false,`, ipam: ranges, want: "[delegates[0].future] [bridge host-local]"},
		{bridge: `"ipMasq": true, "ipMasqBackend": "nftables",`, ipam: ranges, want: "[delegates[0].ipMasqBackend] [bridge host-local]"},
		{ipam: ranges + `, "exclude": []`, want: "[delegates[0].ipam.exclude] [bridge host-local]"},
		{ipam: ranges + `, "routes": [{"dst": "bad", "src": "10.1.0.9"}]`, want: "[delegates[0].ipam.routes[0].src] [bridge host-local]"},
		{ipam: `"ranges": [[{"subnet": "10.1.0.0/24", "step": 2}]]`, want: "[delegates[0].ipam.ranges[0][0].step] [bridge host-local]"},
		{ipam: `"subnet": "10.1.0.0/24", "gateway": "10.2.0.1"`, want: "[delegates[0].ipam.gateway] [bridge host-local]"},
		{ipam: `"type": "dhcp"`, want: "[delegates[0].ipam.type] [bridge dhcp]"},
		{ipam: ranges, portmap: `"externalSetMarkChain": "MARK",`, want: "[delegates[1].externalSetMarkChain] [portmap]"},
		{ipam: ranges, portmap: `"backend": "nftables",`, want: "[delegates[1].backend] [portmap]"},
	} {
		list := fmt.Sprintf(`"delegates": [{%s "type": "bridge", "ipam": {"type": "host-local", %s}}, {%s "type": "portmap"}]`, c.bridge, c.ipam, c.portmap)
		p := plan.New(parse(t, `"builtin": true, "backend": "iptables"`, list), call, newHost(onIPTables))
		var fields, programs []string
		for i := range p.Config.Delegates {
			if field := p.Unimplemented(&p.Config.Delegates[i]); field != "" {
				fields = append(fields, field)
			}
		}
		for _, program := range p.Programs() {
			programs = append(programs, program.Name)
		}
		if got := fmt.Sprint(fields, programs); got != c.want || p.Fault != nil {
			t.Errorf("%s: got %s (%v), want %s", list, got, p.Fault, c.want)
		}
	}
}
