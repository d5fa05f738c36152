package trace

import (
	"testing"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/pkg/portmap"
)

func TestMarksThroughIPTables(t *testing.T) {
	const set = " -j MARK --set-xmark "
	for name, c := range map[string]struct {
		rules   string
		want    Mark
		dropped bool
	}{
		"a mask keeps the other bits": {rules: "-A PREROUTING" + set + "0x11/0xffffffff\n-A PREROUTING" + set + "0x2/0xf", want: Mark{Value: 0x12}},
		"another link's rule":         {rules: "-A PREROUTING -i wg0" + set + "0x1/0x1"},
		"an unknown client":           {rules: "-A PREROUTING -s 10.0.0.0/8" + set + "0x4/0x4", want: Mark{Unknown: 0x4}},
		"behind an uncertain jump":    {rules: "-A PREROUTING -s 10.0.0.0/8 -j SUB\n-A SUB" + set + "0x4/0x4", want: Mark{Unknown: 0x4}},
		"after an uncertain accept":   {rules: "-A PREROUTING -s 10.0.0.0/8 -j ACCEPT\n-A PREROUTING" + set + "0x4/0x4", want: Mark{Unknown: 0x4}},
		"restored from the connection": {
			rules: "-A PREROUTING -j CONNMARK --set-xmark 0x30/0xff\n-A PREROUTING -j CONNMARK --restore-mark --nfmask 0x10 --ctmask 0x10",
			want:  Mark{Value: 0x10},
		},
		"saved and tested": {
			rules: "-A PREROUTING" + set + "0x8/0x8\n-A PREROUTING -j CONNMARK --save-mark --nfmask 0xff --ctmask 0xff\n-A PREROUTING -m connmark --mark 0x8 -j DROP",
			want:  Mark{Value: 0x8}, dropped: true,
		},
		"a drop of a known bit beside an unknown one": {
			rules: "-A PREROUTING -s 10.0.0.0/8" + set + "0x4/0x4\n-A PREROUTING -m mark --mark 0x4/0x4 -j DROP\n-A PREROUTING -m mark ! --mark 0x1/0x1 -j DROP",
			want:  Mark{Unknown: 0x4}, dropped: true,
		},
		"no drop on doubt": {rules: "-A PREROUTING -s 10.0.0.0/8" + set + "0x4/0x4\n-A PREROUTING -m mark --mark 0x4/0x4 -j DROP", want: Mark{Unknown: 0x4}},
	} {
		r := NewRuleset("iptables", iptables.NFT, iptables.Parse("*mangle\n:PREROUTING ACCEPT\n:SUB -\n"+c.rules+"\n"))
		p, end := r.Follow(iptables.Chain{Table: "mangle", Name: "PREROUTING"}, Packet{In: "eth0", Protocol: portmap.TCP, Port: 80})
		if p.Mark != c.want || end.Dropped() != c.dropped {
			t.Errorf("%s: got %+v and %+v, want %+v and dropped %t", name, p.Mark, end, c.want, c.dropped)
		}
	}
}
