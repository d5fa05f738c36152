package policy

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// Whatever a job is called, its label gives back that very job or none.
func FuzzLabel(f *testing.F) {
	f.Add("prod", "db", "main", false)
	f.Add("", "", "", false)
	f.Add("dev", "x\" \"db\n\x1b[2J\xff", "g h", true)
	f.Add("dev", strings.Repeat("é", 100), "g", false)
	f.Fuzz(func(t *testing.T, namespace, id, group string, standalone bool) {
		want := label{File: "/etc/my policy.json", Member: spec.Member{
			Network: "apps",
			Job:     model.Job{Namespace: namespace, ID: id, Group: group, Standalone: standalone},
			Addrs:   []netip.Addr{netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("fd00::2")},
			Veths:   []spec.VethPair{{Veth: "veth0", MAC: "02:00:00:00:00:01", Bridge: "br0"}},
		}}
		alias := want.alias()
		got, ok := parseLabel(spec.VethPair{Veth: "veth0", Bridge: "br0"}, alias)
		if tooLong := got.nameless && len(namespace+id+group) > 15; tooLong {
			want.nameless, want.Job, want.Veths[0].MAC = true, model.Job{}, ""
		}
		if !ok || len(alias) > rtnl.MaxAlias || strings.ContainsAny(alias, "\x00\n\x1b") || !reflect.DeepEqual(got, want) || got.alias() != alias {
			t.Errorf("%s gives %+v, want %+v", alias, got, want)
		}
	})
}
