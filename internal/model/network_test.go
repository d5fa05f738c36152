package model_test

import (
	"encoding/json"
	"net/netip"
	"testing"

	"nomad-bridge-cni/internal/model"
)

func TestRevisionTellsApartAllButAccess(t *testing.T) {
	seen := map[string]string{model.Network{}.Revision(): "nothing"}
	for field, n := range map[string]model.Network{
		"Name":        {Name: "apps"},
		"Backend":     {Backend: model.NFTables},
		"RefusePorts": {RefusePorts: true},
		"Chains":      {Chains: []model.SharedChains{{}}},
		"Subnets":     {Subnets: []model.Subnet{{}}},
		"Masquerade":  {Subnets: []model.Subnet{{Masquerade: true}}},
		"Bridges":     {Links: model.Links{Bridges: []model.Bridge{{}}}},
		"HostLinks":   {Links: model.Links{HostLinks: []model.HostLink{{}}}},
		"Pools":       {Pools: []model.Pool{{}}},
		"Note":        {Note: json.RawMessage("[]")},
	} {
		revision := n.Revision()
		if other, taken := seen[revision]; taken {
			t.Errorf("setting %s gives the same revision as setting %s", field, other)
		}
		seen[revision] = field
		n.Access = model.Access{Ingress: model.IngressPublished, AllowFrom: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}}
		if n.Revision() != revision {
			t.Errorf("with %s set, access changes the revision", field)
		}
	}
}
