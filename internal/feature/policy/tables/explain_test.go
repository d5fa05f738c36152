package tables

import (
	"net/netip"
	"reflect"
	"testing"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

func drift(kind model.DriftKind, what string) []model.Drift {
	return []model.Drift{{Kind: kind, What: what}}
}

func TestExplainElements(t *testing.T) {
	const local, remote = "policy set elements for [10.64.1.2]", "policy set elements for other nodes, under /etc/policy.json"
	empty := onBridge(dbForAPI)
	db := onBridge(dbForAPI, member("db", "veth1", "10.64.1.2"))
	api := onBridge(dbForAPI, member("api", "veth1", "10.64.1.2"))
	remoteAPI := inCluster(empty, elsewhere("api", "10.64.2.2"))

	for _, c := range []struct {
		name          string
		before, after spec.Realm
		want          Findings
	}{
		{"nothing changes", db, db, Findings{}},
		{"a container comes", empty, db, Findings{Drift: drift(model.Missing, local)}},
		{"a container goes", db, empty, Findings{Drift: drift(model.Stale, local), Left: []netip.Addr{addr("10.64.1.2")}}},
		{"a container gets another identity", db, api, Findings{Drift: drift(model.Missing, local), Outdated: true}},
		{"a remote container comes", inCluster(empty), remoteAPI, Findings{Drift: drift(model.Missing, remote)}},
		{"a remote container becomes a limited job", inCluster(empty, elsewhere("web", "10.64.2.2")), inCluster(empty, elsewhere("db", "10.64.2.2")), Findings{
			Drift: drift(model.Missing, remote), Demoted: map[netip.Addr]bool{addr("10.64.2.2"): true},
		}},
		{"an outside address becomes a node's", withoutContainers(remoteAPI), inCluster(empty), Findings{
			Drift: drift(model.Missing, remote), Demoted: map[netip.Addr]bool{addr("192.0.2.2"): true},
		}},
		{"a remote container goes", remoteAPI, inCluster(empty), Findings{
			Drift: drift(model.Stale, remote), Demoted: map[netip.Addr]bool{addr("10.64.2.2"): true},
		}},
	} {
		differences, onlyElements := nft.Between(of(c.before), of(c.after))
		got := Explain([]spec.Realm{c.after}, Orphans{}, differences)
		if !onlyElements || !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: got %+v, %t, want %+v", c.name, got, onlyElements, c.want)
		}
	}
}

func TestExplainTables(t *testing.T) {
	realm := onBridge(allowAll)
	own, lost := nft.Inet(TableName(realm.File)), nft.Inet(TablePrefix+"lost")
	stale := []nft.Element{{Set: "remote_outsiders_v4", Key: "\x0a\x40\x02\x02"}}

	for _, c := range []struct {
		name       string
		difference nft.Difference
		want       Findings
	}{
		{"the table is missing", nft.Difference{TableID: own, Rebuilt: true}, Findings{
			Drift: drift(model.Missing, "nftables table "+own.Name+" for the policy /etc/policy.json"), Outdated: true,
		}},
		{"a rule differs", nft.Difference{TableID: own, Chains: []nft.ChainDifference{{}}}, Findings{
			Drift: drift(model.Stale, "nftables rules for the policy /etc/policy.json"), Outdated: true,
		}},
		{"the table goes", nft.Deletion(own), Findings{Drift: drift(model.Stale, "nftables table "+own.Name)}},
		{"a lost realm's table", nft.Difference{TableID: lost, Stale: stale}, Findings{
			Drift: drift(model.Stale, "policy set elements for other nodes, in "+lost.Name),
		}},
		{"another table", nft.Deletion(nft.Inet("nomad_cni")), Findings{}},
	} {
		got := Explain([]spec.Realm{realm}, Orphans{Tables: []string{lost.Name}}, []nft.Difference{c.difference})
		if !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: got %+v, want %+v", c.name, got, c.want)
		}
	}
}
